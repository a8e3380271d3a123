"""One call of an ATen op as a rule sees it, and the ops that the rule makes of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy
import torch

from tilewright.errors import UnsupportedError
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op

TorchSize: TypeAlias = int | sympy.Expr
"""A size in a torch graph: a number, or an expression in the graph's integer inputs if it changes between calls."""


def size_of(size: Any) -> TorchSize:
    """A SymInt as an expression, which can be compared without making Dynamo guard on the answer."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def evaluated(sizes: Sequence[TorchSize], symbols: Mapping[sympy.Symbol, int]) -> tuple[int, ...]:
    numbers = {symbol: sympy.Integer(value) for symbol, value in symbols.items()}
    return tuple(size if isinstance(size, int) else int(size.xreplace(numbers)) for size in sizes)


def symbols_in(sizes: Sequence[TorchSize]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


def _with_one_inferred(shape: Sequence[TorchSize]) -> Sequence[TorchSize]:
    """The shape with -1 for its most derived size. Each size that is passed in would have classes of its own."""
    varying = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if not varying or -1 in shape:
        return shape
    inferred = max(varying, key=lambda axis: sympy.count_ops(shape[axis]))
    if not all(sympy.sympify(size).is_positive for axis, size in enumerate(shape) if axis != inferred):
        return shape
    return [-1 if axis == inferred else size for axis, size in enumerate(shape)]


class Operand(NamedTuple):
    """A tensor among a call's arguments. It holds float32, unless it is a mask."""

    tensor: LogicalTensor
    shape: tuple[TorchSize, ...]
    strides: tuple[TorchSize, ...]
    """The strides that the tensor has in eager mode."""
    dtype: np.dtype = np.dtype(np.float32)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass
class Call:
    name: str
    shape: tuple[TorchSize, ...]
    """The shape of the first result."""
    used_results: int
    """The number of results up to the last one that is read."""
    ids: Iterator[int]
    ops: list[Op] = field(default_factory=list)
    constants: dict[int, np.ndarray] = field(default_factory=dict)
    size_lists: dict[int, tuple[TorchSize, ...]] = field(default_factory=dict)
    """The lists of integers that are known only when the graph is called."""

    def op(self, kind: str, *inputs: Operand | LogicalTensor | float | None, **attributes: Any) -> LogicalTensor:
        """Add an op. A number among the inputs becomes a float32, as it does in torch."""
        return self.results(kind, 1, *inputs, **attributes)[0]

    def results(
        self, kind: str, count: int, *inputs: Operand | LogicalTensor | float | None, **attributes: Any
    ) -> list[LogicalTensor]:
        """Add an op with so many results."""
        tensors = [self._tensor(x) for x in inputs]
        outputs = [LogicalTensor(next(self.ids), "f32") for _ in range(count)]
        while tensors[-1] is None:
            tensors.pop()
        self.ops.append(Op(next(self.ids), kind, tensors, outputs, name=self.name, **attributes))
        return outputs

    def integers(self, sizes: Sequence[TorchSize]) -> LogicalTensor:
        if not symbols_in(sizes):
            return self._constant(np.array(sizes, np.int64), "s64")
        tensor = LogicalTensor(next(self.ids), "s64")
        self.size_lists[tensor.id] = tuple(sizes)
        return tensor

    def filled(self, shape: Sequence[TorchSize], value: float) -> LogicalTensor:
        require(not symbols_in(shape), "its number of channels changes from call to call")
        return self._constant(np.full(shape, value, np.float32), "f32")

    def reshaped(self, x: Operand | LogicalTensor, shape: Sequence[TorchSize]) -> LogicalTensor:
        return self.op("Reshape", x, self.integers(_with_one_inferred(shape)), special_zero=False)

    def _tensor(self, x: Operand | LogicalTensor | float | None) -> LogicalTensor | None:
        if isinstance(x, Operand):
            return x.tensor
        if x is None or isinstance(x, LogicalTensor):
            return x
        require(isinstance(x, int | float), "a number in it changes from call to call")
        with np.errstate(over="ignore"):
            return self._constant(np.array(x, np.float32), "f32")

    def _constant(self, value: np.ndarray, data_type: str) -> LogicalTensor:
        tensor = LogicalTensor(next(self.ids), data_type, property="constant")
        self.constants[tensor.id] = value
        return tensor


Rule = Callable[..., LogicalTensor | list[LogicalTensor]]
"""Translates one op, from a `Call` and every argument of the op's schema. It may leave out the last results."""


def same_as(kind: str, **attributes: Any) -> Rule:
    """One op on all the arguments."""
    return lambda call, *inputs: call.op(kind, *inputs, **attributes)


def require(condition: object, otherwise: str) -> None:
    """Leave the op to PyTorch unless `condition` holds."""
    if not condition:
        raise UnsupportedError(otherwise)
