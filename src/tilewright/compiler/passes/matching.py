"""Finds patterns of several nodes in a program, and replaces them.

A pattern is an expression, which is matched from its last node backward. This pass joins x * sigmoid(x):

    x = Tensor()
    silu = Apply("Multiply", x, Apply("Sigmoid", x))
    rewrite(program, (silu, lambda match: Emit(KINDS["SiLU"](), match[x])))

A pattern object that appears twice stands for the same tensor in both places.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.op import Op
from tilewright.ops.operator import KINDS, Operator

_COMMUTATIVE = {"Add", "Multiply", "Maximum", "Minimum", "Equal", "And", "Or"}
# How far an exporter's rounding may have moved a number, by the bytes of its type.
_ROUNDING = {4: 2e-7, 8: 4e-16}


@dataclass(frozen=True)
class Match:
    """What the parts of a pattern stand for. `part in match` tells whether an alternative was the one that fitted."""

    program: Program
    writers: Mapping[int, int]
    tensors: Mapping[Pattern, int | None] = field(default_factory=dict)

    def __contains__(self, part: Pattern) -> bool:
        return self.tensors.get(part) is not None

    def __getitem__(self, part: Pattern) -> int:
        tensor = self.tensors[part]
        assert tensor is not None
        return tensor

    def get(self, part: Pattern) -> int | None:
        return self.tensors.get(part)

    def node(self, part: Pattern) -> Node:
        return self.program.nodes[self.writers[self[part]]]

    def operator(self, part: Pattern) -> Any:
        return self.node(part).operator

    def value(self, part: Pattern) -> np.ndarray:
        return self.program.constants[self[part]]

    def covered(self) -> set[int]:
        """The positions of the nodes that a replacement stands for."""
        return {self.writers[self[part]] for part in self.tensors if isinstance(part, Apply) and not part.shared}


class Pattern(ABC):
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
        value = None if tensor is None else match.program.constants.get(tensor)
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
        self._kind = kind
        self._where = where
        self.shared = shared
        self._inputs = [_as_pattern(part) for part in inputs]

    def _extensions(self, tensor: int | None, match: Match) -> Iterator[Match]:
        if tensor is None or tensor not in match.writers:
            return
        node = match.program.nodes[match.writers[tensor]]
        if type(node.operator) is not KINDS[self._kind] or tensor != node.outputs[0]:
            return
        if getattr(node.operator, "auto_broadcast", "numpy") != "numpy" or not self._where(node.operator):
            return
        if len(node.inputs) > len(self._inputs):
            return
        inputs = [*node.inputs, *[None] * (len(self._inputs) - len(node.inputs))]
        yield from _match_all(self._inputs, inputs, match)
        if self._kind in _COMMUTATIVE:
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


class Emit:
    """A new node with one output. Each input is a tensor's id, a new constant, another new node or None."""

    def __init__(self, operator: Operator, *inputs: int | np.ndarray | Emit | None) -> None:
        self.operator = operator
        self.inputs = inputs


Rule = tuple[Pattern, Callable[[Match], Emit | None]]
"""A pattern, and a function that gives what replaces a match, or None to turn the match down."""


def rewrite(program: Program, *rules: Rule) -> Program:
    """Apply the first rule that fits at each node. Later nodes come first, so that a pattern is found whole."""
    rewriter = _Rewriter(program)
    for position in reversed(range(len(program.nodes))):
        rewriter.try_rules(position, rules)
    return rewriter.result()


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._readers = program.readers()
        self._empty_match = Match(program, program.writers())
        self._constants = dict(program.constants)
        self._ids = count(program.unused_id())
        self._nodes = [[node] for node in program.nodes]
        """What now stands at each position of the old program."""

    def result(self) -> Program:
        nodes = tuple(node for nodes in self._nodes for node in nodes)
        return replace(self._program, nodes=nodes, constants=self._constants)

    def try_rules(self, position: int, rules: Sequence[Rule]) -> None:
        if not self._nodes[position]:
            return
        output = self._program.nodes[position].outputs[0]
        for pattern, build in rules:
            for match in pattern.matches(output, self._empty_match):
                covered = match.covered()
                if self._is_closed(covered, output) and (replacement := build(match)) is not None:
                    ops = tuple(op for place in sorted(covered) for op in self._program.nodes[place].ops)
                    for place in covered:
                        self._nodes[place] = []
                    self._add(replacement, position, output, ops)
                    return

    def _is_closed(self, covered: set[int], output: int) -> bool:
        """Whether `output` is all that the rest of the program reads of these nodes."""
        inner = [tensor for place in covered for tensor in self._program.nodes[place].outputs if tensor != output]
        return all(reader in covered for tensor in inner for reader in self._readers[tensor])

    def _add(self, new: Emit, position: int, output: int, ops: tuple[Op, ...]) -> None:
        inputs: list[int | None] = []
        for given in new.inputs:
            tensor = given if given is None or isinstance(given, int) else next(self._ids)
            if tensor is not None:
                self._readers[tensor].append(position)
                if isinstance(given, Emit):
                    self._add(given, position, tensor, ops[-1:])
                elif isinstance(given, np.ndarray):
                    self._constants[tensor] = given
            inputs.append(tensor)
        while inputs and inputs[-1] is None:
            inputs.pop()
        self._nodes[position].append(Node(new.operator, tuple(inputs), (output,), ops))
