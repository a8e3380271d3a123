"""Patterns of several nodes, which `Editor.matches` finds in a program.

A pattern is an expression, which is matched from its last node backward. This pass joins x * sigmoid(x):

    x = Tensor()
    for match in editor.matches(Apply("Multiply", x, Apply("Sigmoid", x))):
        editor.replace(match, KINDS["SiLU"](), [match[x]])

A pattern object that appears twice stands for the same tensor in both places.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.compiler.program import Node
from tilewright.op import Op
from tilewright.ops.operator import KINDS, Operator

if TYPE_CHECKING:
    from tilewright.compiler.editor import Editor

_COMMUTATIVE = {"Add", "Multiply", "Maximum", "Minimum", "Equal", "And", "Or"}
# How far an exporter's rounding may have moved a number, by the bytes of its type.
_ROUNDING = {4: 2e-7, 8: 4e-16}


@dataclass(frozen=True)
class Match:
    """What the parts of a pattern stand for. `part in match` tells whether an alternative was the one that fitted."""

    editor: Editor
    pattern: Pattern
    """The whole pattern."""
    tensors: Mapping[Pattern, int | None] = field(default_factory=dict)

    def __contains__(self, part: Pattern) -> bool:
        return self.tensors.get(part) is not None

    def __getitem__(self, part: Pattern) -> int:
        tensor = self.tensors[part]
        assert tensor is not None
        return tensor

    def node(self, part: Pattern) -> Node:
        node = self.editor.writer(self[part])
        assert node is not None
        return node

    def operator(self, part: Pattern) -> Any:
        return self.node(part).operator

    def value(self, part: Pattern) -> np.ndarray:
        return self.editor.constants[self[part]]

    @property
    def nodes(self) -> list[Node]:
        """The nodes that a replacement stands for, in running order."""
        return self.editor.in_order(
            [self[part] for part in self.tensors if isinstance(part, Apply) and not part.shared]
        )

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(op for node in self.nodes for op in node.ops)

    @property
    def outputs(self) -> tuple[int, ...]:
        """The one tensor that the whole pattern stands for."""
        return (self[self.pattern],)


class Pattern(ABC):
    """Describes a tensor by how it is computed."""

    kinds: tuple[type, ...] = (Operator,)
    """The operators that a match can end in. No other node needs to be tried."""

    def matches(self, tensor: int | None, match: Match) -> Iterator[Match]:
        """Each way to extend `match` so that this pattern stands for `tensor`. None is an input that is left out."""
        if self not in match.tensors:
            for extended in self._extensions(tensor, match):
                yield replace(extended, tensors={**extended.tensors, self: tensor})
        elif match.tensors[self] == tensor:
            yield match

    @abstractmethod
    def _extensions(self, tensor: int | None, match: Match) -> Iterator[Match]: ...


Part = Pattern | float | None
"""Inside a pattern, a float is short for that `Number`, and None for an input that is left out."""


class Tensor(Pattern):
    """Any tensor."""

    def _extensions(self, tensor: int | None, match: Match) -> Iterator[Match]:
        if tensor is not None:
            yield match


class _LeftOut(Pattern):
    def _extensions(self, tensor: int | None, match: Match) -> Iterator[Match]:
        if tensor is None:
            yield match


class Constant(Pattern):
    """A constant whose value passes the test `where`."""

    def __init__(self, where: Callable[[np.ndarray], bool] = lambda value: True) -> None:
        self._where = where

    def _extensions(self, tensor: int | None, match: Match) -> Iterator[Match]:
        value = None if tensor is None else match.editor.constants.get(tensor)
        if value is not None and self._where(value):
            yield match


class Number(Constant):
    """A constant float, which is `wanted` but for rounding. It has rank 0, so it cannot change a result's shape."""

    def __init__(self, wanted: float | None = None) -> None:
        def fits(value: np.ndarray) -> bool:
            if value.ndim != 0 or value.dtype.kind != "f":
                return False
            return wanted is None or math.isclose(float(value), wanted, rel_tol=_ROUNDING.get(value.itemsize, 0))

        super().__init__(fits)


class AnyOf(Pattern):
    """One of several alternatives, which are tried in order."""

    def __init__(self, *alternatives: Part) -> None:
        self._alternatives = [_as_pattern(part) for part in alternatives]
        self.kinds = tuple(kind for alternative in self._alternatives for kind in alternative.kinds)

    def _extensions(self, tensor: int | None, match: Match) -> Iterator[Match]:
        for alternative in self._alternatives:
            yield from alternative.matches(tensor, match)


class Apply(Pattern):
    """The first output of a node of some kind, whose operator passes the test `where`.

    The inputs of a commutative op are tried in both orders. A pattern is replaced only if nothing else reads the
    tensors inside it. A `shared` node is the exception: it stays in the program, for any other readers.
    """

    def __init__(
        self, kind: str, *inputs: Part, where: Callable[[Any], bool] = lambda operator: True, shared: bool = False
    ) -> None:
        self.kinds = (KINDS[kind],)
        self._is_commutative = kind in _COMMUTATIVE
        self._where = where
        self.shared = shared
        self._inputs = [_as_pattern(part) for part in inputs]

    def _extensions(self, tensor: int | None, match: Match) -> Iterator[Match]:
        node = None if tensor is None else match.editor.writer(tensor, self.kinds)
        if node is None or type(node.operator) not in self.kinds or tensor != node.outputs[0]:
            return
        if getattr(node.operator, "auto_broadcast", "numpy") != "numpy" or not self._where(node.operator):
            return
        if len(node.inputs) > len(self._inputs):
            return
        inputs = [*node.inputs, *[None] * (len(self._inputs) - len(node.inputs))]
        yield from _match_all(self._inputs, inputs, match)
        if self._is_commutative:
            yield from _match_all(self._inputs, inputs[::-1], match)


def _as_pattern(part: Part) -> Pattern:
    if part is None:
        return _LeftOut()
    return part if isinstance(part, Pattern) else Number(part)


def _match_all(patterns: Sequence[Pattern], tensors: Sequence[int | None], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in patterns[0].matches(tensors[0], match):
        yield from _match_all(patterns[1:], tensors[1:], extended)


def times(pattern: Pattern, factor: float) -> Pattern:
    """`pattern` multiplied by a number, or divided by its reciprocal."""
    return AnyOf(Apply("Multiply", pattern, factor), Apply("Divide", pattern, 1 / factor))


class Reduced(AnyOf):
    """A reduction that keeps its axes, which are an attribute or a constant input."""

    def __init__(self, kind: str, x: Pattern) -> None:
        self._listed = Constant(lambda value: value.ndim == 1 and value.size > 0 and value.dtype.kind == "i")
        super().__init__(
            Apply(kind, x, where=lambda operator: operator.keep_dims and bool(operator.axes)),
            Apply(kind, x, self._listed, where=lambda operator: operator.keep_dims and not operator.axes),
        )

    def axes(self, match: Match) -> tuple[int, ...]:
        return tuple(match.value(self._listed).tolist() if self._listed in match else match.operator(self).axes)
