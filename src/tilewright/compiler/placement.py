"""Decides where each result is written: into an output, into its part of a Concat, or into the arena."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.ops.indexing import Concat
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Array, dense_strides
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.runtime.sizes import is_open

# Pixels that lie a multiple of this apart share so few of L1's sets that one window's pixels evict each other.
_CROWDED_BYTES = 512


class Part(NamedTuple):
    whole: int
    axis: int
    start: int


class Placement:
    """A tensor's layout is settled by the first op that writes any of it."""

    def __init__(self, planner: Planner, program: Program, specs: Mapping[int, Spec]) -> None:
        self._planner, self._specs = planner, specs
        self._homes: dict[int, Array] = {}
        self._open_ports: dict[int, Array] = {}
        self._parts: dict[int, Part] = {}
        for node in program.nodes:
            if isinstance(node.operator, Concat):
                start, axis = 0, node.operator.axis % specs[node.outputs[0]].rank
                for tensor in node.reads:
                    self._parts.setdefault(tensor, Part(node.outputs[0], axis, start))
                    start += specs[tensor].shape[axis]

    def add_output(self, tensor: int, port: Array, *, any_layout: bool) -> None:
        if tensor not in self._homes and tensor not in self._open_ports:
            (self._open_ports if any_layout else self._homes)[tensor] = port

    def home(self, tensor: int, order: Sequence[int] | None, gaps: bool = False) -> Array:
        """Where the tensor is best written. If that is still open, it gets its axes in `order`."""
        nested = []
        while tensor not in self._homes and tensor not in self._open_ports and tensor in self._parts:
            nested.append(tensor)
            tensor = self._parts[tensor].whole
        if tensor not in self._homes:
            spec = self._specs[tensor]
            if tensor in self._open_ports:
                self._homes[tensor] = self._open_ports[tensor].restrided(spec.shape, dense_strides(spec.shape, order))
            else:
                self._homes[tensor] = self._empty(spec, order, gaps)
        home = self._homes[tensor]
        for part in reversed(nested):
            _, axis, start = self._parts[part]
            home = self._homes[part] = home.sliced(axis, start, start + self._specs[part].shape[axis])
        return home

    def place(self, tensor: int, order: Sequence[int] | None, gaps: bool) -> Array:
        """The tensor's home if that has this layout, and else new memory that has."""
        home = self.home(tensor, order, gaps)
        if home.is_dense(order) or (gaps and _has_even_rows(home if order is None else home.transposed(order))):
            return home
        return self._empty(self._specs[tensor], order, gaps)

    def _empty(self, spec: Spec, order: Sequence[int] | None, gaps: bool) -> Array:
        axis = order[-1] if order else spec.rank - 1
        if not gaps or spec.rank < 3 or not _is_crowded(spec.shape[axis], spec.dtype):
            return self._planner.empty(spec.shape, spec.dtype, order)
        shape = list(spec.shape)
        shape[axis] = odd_lines(shape[axis], spec.dtype)
        return self._planner.empty(shape, spec.dtype, order).sliced(axis, 0, spec.shape[axis])


def _is_crowded(length: int, dtype: np.dtype) -> bool:
    return not is_open(length) and length * dtype.itemsize % _CROWDED_BYTES == 0


def _has_even_rows(x: Array) -> bool:
    """Whether `x` is a matrix with contiguous rows."""
    return (
        x.rank > 0
        and (x.strides[-1] == 1 or x.shape[-1] == 1)
        and x.reshaped((math.prod(x.shape[:-1]), x.shape[-1])) is not None
    )
