"""Decides where each result is written: into an output, into its part of a Concat, or into the arena."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.ops.checks import inverse
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.movement.scatter import Scattering
from tilewright.ops.movement.shapes import Reshaping, nearest_order
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.operator import Spec
from tilewright.ops.softmax import SoftMax
from tilewright.runtime.array import Array, Buffer, Shape, dense_strides, is_always_one
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import is_open

# Pixels that lie a multiple of this apart share so few of L1's sets that one window's pixels evict each other.
_CROWDED_BYTES = 512
# A scatter's input is followed through at most so many readers, so that planning takes linear time.
_MOST_FOLLOWED = 16


class Part(NamedTuple):
    """Where a tensor lies in `whole`, the result of a Concat."""

    whole: int
    axis: int
    start: int
    is_plane: bool
    """Whether all the parts have size 1 along the axis."""


class Viewed(NamedTuple):
    """Says that a tensor's last reader is a view, or works in place, and has the result `whole`."""

    whole: int
    view: Reshaping | StaticTranspose | SoftMax | Scattering


class Placement:
    """Gives each tensor a home: the memory where it is best written.

    A tensor's holder is the larger or later tensor that it lies in. The first op to write into a home sets its layout.
    """

    def __init__(self, planner: Planner, program: Program, specs: Mapping[int, Spec]) -> None:
        self._planner = planner
        self._specs = specs
        self._homes: dict[int, Array] = {}
        self._open_ports: dict[int, Array] = {}
        self._holders: dict[int, Part | Viewed] = {}
        for node in program.nodes:
            if isinstance(node.operator, Concat):
                start = 0
                axis = node.operator.axis % specs[node.outputs[0]].rank
                are_planes = all(is_always_one(specs[tensor].shape[axis]) for tensor in node.reads)
                for tensor in node.reads:
                    self._holders.setdefault(tensor, Part(node.outputs[0], axis, start, are_planes))
                    start += specs[tensor].shape[axis]
        # Detectors reshape each level's map before they join them.
        readers = program.readers()
        shared = _shared_tensors(program)
        for node in reversed(program.nodes):
            if isinstance(node.operator, Reshaping | StaticTranspose) and node.outputs[0] in self._holders:
                if len(readers[node.reads[0]]) == len(readers[node.outputs[0]]) == 1:
                    self._holders[node.reads[0]] = Viewed(node.outputs[0], node.operator)
            elif isinstance(node.operator, SoftMax) and len(node.outputs) == 1:
                if node.outputs[0] in program.outputs and node.reads[0] not in shared:
                    self._holders[node.reads[0]] = Viewed(node.outputs[0], node.operator)
        # A decoder's layers update one cache in turn.
        scattered = {node.outputs[0] for node in program.nodes if isinstance(node.operator, Scattering)}
        for position, node in enumerate(program.nodes):
            if isinstance(node.operator, Scattering) and node.reads[0] in scattered:
                if _is_spent_at(program, readers, position):
                    self._holders.setdefault(node.reads[0], Viewed(node.outputs[0], node.operator))

    def add_output(self, tensor: int, port: Array, *, any_layout: bool) -> None:
        if tensor not in self._homes and tensor not in self._open_ports:
            (self._open_ports if any_layout else self._homes)[tensor] = port

    def home(self, tensor: int, order: Sequence[int] | None, gaps: bool = False) -> Array:
        """The tensor's home. If the home's layout is still open, its axes are laid out in `order`."""
        order = tuple(range(self._specs[tensor].rank) if order is None else order)
        nested = []
        while tensor not in self._homes and tensor not in self._open_ports and tensor in self._holders:
            nested.append((tensor, order))
            order = self._order_of_whole(tensor, order)
            tensor = self._holders[tensor].whole
        if tensor not in self._homes:
            spec = self._specs[tensor]
            if tensor in self._open_ports:
                self._homes[tensor] = self._open_ports[tensor].restrided(spec.shape, dense_strides(spec.shape, order))
            else:
                self._homes[tensor] = self._empty(spec, order, gaps)
        home = self._homes[tensor]
        for part, order in reversed(nested):
            home = self._homes[part] = self._inside(home, part) or self._empty(self._specs[part], order, gaps)
        return home

    def place(self, tensor: int, order: Sequence[int] | None, gaps: bool) -> Array:
        """Memory for the tensor with its axes in `order`: its home if that fits, and else new memory."""
        home = self.home(tensor, order, gaps)
        if home.is_dense(order) or (gaps and _has_even_rows(home if order is None else home.transposed(order))):
            return home
        return self._empty(self._specs[tensor], order, gaps)

    def _order_of_whole(self, tensor: int, order: Shape) -> Shape:
        """The order that the tensor's holder needs, for the tensor to have `order`."""
        holder = self._holders[tensor]
        spec = self._specs[tensor]
        if isinstance(holder, Part) and holder.is_plane and order[-1] == holder.axis:
            # Interleaved, each part would be written one element at a time.
            return (holder.axis, *order[:-1])
        if isinstance(holder, Part) or isinstance(holder.view, SoftMax | Scattering):
            return order
        if isinstance(holder.view, StaticTranspose):
            return tuple(map(holder.view.axes(spec.rank).index, order))
        shape = self._specs[holder.whole].shape
        x = Array(Buffer(0), spec.dtype, spec.shape, dense_strides(spec.shape, order))
        return tuple(range(len(shape))) if 0 in shape else nearest_order(x, shape)

    def _inside(self, whole: Array, tensor: int) -> Array | None:
        """Where a tensor lies in its holder's home. It is None if no view of that has the tensor's shape."""
        holder = self._holders[tensor]
        shape = self._specs[tensor].shape
        if isinstance(holder, Part):
            return whole.sliced(holder.axis, holder.start, holder.start + shape[holder.axis])
        if isinstance(holder.view, StaticTranspose):
            return whole.transposed(inverse(holder.view.axes(len(shape))))
        return whole.reshaped(shape)

    def _empty(self, spec: Spec, order: Sequence[int] | None, gaps: bool) -> Array:
        axis = order[-1] if order else spec.rank - 1
        if not gaps or spec.rank < 3 or not _is_crowded(spec.shape[axis], spec.dtype):
            return self._planner.empty(spec.shape, spec.dtype, order)
        shape = list(spec.shape)
        shape[axis] = odd_lines(shape[axis], spec.dtype)
        return self._planner.empty(shape, spec.dtype, order).sliced(axis, 0, spec.shape[axis])


def _shared_tensors(program: Program) -> set[int]:
    """The tensors that no reader may overwrite: they have a second reader, or may hold a tensor that has."""
    shared = {tensor for tensor, readers in program.readers().items() if len(readers) > 1}
    for node in program.nodes:
        if isinstance(node.operator, Concat | Reshaping | StaticTranspose):
            held = node.reads if isinstance(node.operator, Concat) else node.reads[:1]
            if not shared.isdisjoint(held):
                shared.add(node.outputs[0])
    return shared


def _is_spent_at(program: Program, readers: Mapping[int, Sequence[int | None]], position: int) -> bool:
    """Whether the scatter at `position` may overwrite its first input, because all other readers have finished.

    Any op may give a view of its input, or run later as part of a group, except a scatter.
    """
    x, *others = program.nodes[position].reads
    pending = [reader for reader in readers[x] if reader != position]
    for _ in range(_MOST_FOLLOWED):
        if not pending:
            return x not in others
        reader = pending.pop()
        if reader is None or reader >= position:
            return False
        node = program.nodes[reader]
        if not isinstance(node.operator, Scattering):
            pending += (each for tensor in node.outputs for each in readers[tensor])
    return False


def _is_crowded(length: int, dtype: np.dtype) -> bool:
    return not is_open(length) and length * dtype.itemsize % _CROWDED_BYTES == 0


def _has_even_rows(x: Array) -> bool:
    """Whether `x` is a matrix with contiguous rows."""
    return (
        x.rank > 0
        and (x.strides[-1] == 1 or x.shape[-1] == 1)
        and x.reshaped((math.prod(x.shape[:-1]), x.shape[-1])) is not None
    )
