"""Packs weights into the panels that the register tile reads. A number format may encode these further."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.products.pack import pack, pack_by_channel, pack_filters
from tilewright.routines.elementwise import apply, copy, fill
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.runtime.recoverable import RecoverableArray
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open

# Each count of taps has a kernel of its own. It is worth compiling where a copy would take 30 microseconds.
_MOST_UNROLLED_TAPS = 27
_LEAST_WEIGHTS_FOR_A_KERNEL = 1 << 16


class PanelLayout(NamedTuple):
    """How some weights become plain panels, [*outer, *depth_axes, column]."""

    weights: Array
    """[group, ..., channel, column]"""
    form: Hashable
    """What tells these panels from others that are made of the same weights."""
    outer: Shape
    """The groups, the panels, and in Winograd the points."""
    depth_axes: Shape
    width: int
    dtype: np.dtype
    fill: Callable[[Planner, Array], None]
    """`fill(planner, out)` adds the calls that write the plain panels."""
    depth_block: int = 0
    """The terms of each depth block, if each is packed by itself. Only a stack of matrices can have such blocks."""
    is_permutation: bool = False
    """Whether the panels hold the weights themselves, only in another order."""

    @classmethod
    def of(cls, weights: Array, width: int, depth_block: int = 0) -> PanelLayout:
        """The layout of weights that are not transformed."""
        groups, *middle, columns = weights.shape
        outer = (groups, ceil_div(columns, width))

        def fill(planner: Planner, out: Array) -> None:
            pack_panels(planner, weights, out)

        return cls(weights, ("panels", width), outer, tuple(middle), width, weights.dtype, fill, depth_block, True)

    @property
    def depth(self) -> int:
        return math.prod(self.depth_axes)

    @property
    def shape(self) -> Shape:
        return (*self.outer, *self.depth_axes, self.width)

    def blocks(self) -> list[PanelLayout]:
        """The layout of each depth block."""
        starts = range(0, self.depth, self.depth_block)
        slices = [self.weights.sliced(1, start, min(start + self.depth_block, self.depth)) for start in starts]
        return [PanelLayout.of(weights, self.width) for weights in slices]


def pack_panels(planner: Planner, weights: Array, out: Array) -> None:
    """out[group, panel, ..., column] = weights[group, ..., panel * width + column], or 0 past the last column."""
    groups, *middle, columns = weights.shape
    strides = weights.strides
    width = out.shape[-1]
    if is_open(columns):
        return _pack_open_width(planner, weights, out)
    if _pack_filters(planner, weights, out) or _pack_by_channel(planner, weights, out):
        return
    whole, left = divmod(columns, width)
    panels = weights.restrided((groups, whole + 1, *middle, width), (strides[0], width * strides[-1], *strides[1:]))
    copy(planner, panels.sliced(1, 0, whole), out.sliced(1, 0, whole))
    if left:
        ragged = out.sliced(1, whole, whole + 1)
        last = panels.rank - 1
        fill(planner, ragged)
        copy(planner, panels.sliced(1, whole, whole + 1).sliced(last, 0, left), ragged.sliced(last, 0, left))


def _pack_filters(planner: Planner, weights: Array, out: Array) -> bool:
    """Pack [group, *taps, channel, column] if it lies as OIX weights do, and say whether it did.

    A copy would transpose the taps of one channel at a time, which fill only a part of a vector.
    """
    rank = weights.rank
    lanes = planner.target.lanes(weights.dtype)
    if rank < 4 or weights.dtype.kind != "f" or is_open(*weights.shape) or not weights.size or out.shape[-1] % lanes:
        return False
    groups, *taps, channels, columns = weights.shape
    by_filter = weights.transposed((0, rank - 1, rank - 2, *range(1, rank - 2)))
    filters = by_filter.reshaped((groups, columns, channels * math.prod(taps)))
    panels = out.reshaped((*out.shape[:2], math.prod(taps), *out.shape[-2:]))
    if filters is None or panels is None or filters.strides[-1] != 1 or panels.strides[-1] != 1:
        return False
    vectors = groups * out.shape[1] * out.shape[-1] // lanes
    each = planner.share(vectors, planner.target.timings.packing_vector_cycles * filters.shape[-1])
    planner.call(planner.kernel(pack_filters, out.dtype), ceil_div(vectors, each), x=filters, out=panels, each=each)
    return True


def _pack_by_channel(planner: Planner, weights: Array, out: Array) -> bool:
    """As `_pack_filters`, for IOX weights. A transposed convolution of stride 1 reads their taps in reverse."""
    lanes = planner.target.lanes(weights.dtype)
    if weights.rank < 4 or weights.dtype.kind != "f" or is_open(*weights.shape) or out.shape[-1] % lanes:
        return False
    groups, *kernel_size, channels, columns = weights.shape
    taps = math.prod(kernel_size)
    if not 1 < taps <= _MOST_UNROLLED_TAPS or weights.size < _LEAST_WEIGHTS_FOR_A_KERNEL:
        return False
    source = weights.reshaped((groups, taps, channels, columns))
    panels = out.reshaped((*out.shape[:2], taps, *out.shape[-2:]))
    if source is None or panels is None or abs(source.strides[1]) != 1 or source.strides[3] != taps:
        return False
    if source.strides[1] < 0:
        source = source.sliced(1, taps - 1, -1, -1)
        panels = panels.sliced(2, taps - 1, -1, -1)
    rows = groups * out.shape[1] * channels
    each = planner.share(rows, planner.target.timings.packing_vector_cycles * taps * out.shape[-1] / lanes)
    kernel = planner.kernel(pack_by_channel, out.dtype, taps)
    planner.call(kernel, ceil_div(rows, each), x=source.transposed((0, 2, 3, 1)), out=panels, each=each)
    return True


def _pack_open_width(planner: Planner, weights: Array, out: Array) -> None:
    """One kernel serves any number of whole panels and any rest, where copies would differ from size to size."""
    if weights.strides[-1] != 1:
        strided = weights
        weights = planner.empty(weights.shape, weights.dtype)
        copy(planner, strided, weights)
    rows = math.prod(out.shape[:-1])
    width = out.shape[-1]
    each = planner.share(rows, 4 + 2 * width / planner.target.lanes(out.dtype))
    kernel = planner.kernel(pack, out.dtype, weights.rank, width)
    planner.call(kernel, ceil_div(rows, each), x=weights, out=out, each=each, total=rows)


def plain_panels(planner: Planner, layout: PanelLayout) -> Array:
    """The panels in the layout's own type, as [*outer, depth, column]."""
    panels = planner.prepare(
        layout.weights, layout.form, layout.shape, layout.fill, layout.dtype, layout.is_permutation
    )
    panels = panels.view((*layout.outer, layout.depth, layout.width))
    if layout.is_permutation:
        drop_source(layout.weights, panels.view((panels.shape[0], 1, *panels.shape[1:])))
    return panels


def drop_source(weights: Array, panels: Array, stored_type: str = "") -> None:
    """Let plain panels[group, depth block, panel, depth, column] replace their source, if they hold all of it.

    `stored_type` names the type whose bits the panels hold, if that is not their own type.
    """
    source = weights.buffer.value
    if not isinstance(source, RecoverableArray) or not panels.is_constant:
        return
    if weights.size == source.size and weights.is_dense(weights.order):
        # The function must not hold `weights`, which would be a cycle of references.
        strides = tuple(int(stride) * weights.dtype.itemsize for stride in weights.strides)
        shape = tuple(map(int, weights.shape))
        source.block.drop(partial(_unpack, panels.numpy(), stored_type, weights.dtype, shape, strides))


def _unpack(
    panels: np.ndarray, stored_type: str, dtype: np.dtype, shape: Shape, strides: Shape, memory: np.ndarray
) -> None:
    """Undo `pack_panels`, for weights of this type and shape that lie in `memory` with these strides in bytes."""
    weights: np.ndarray = np.ndarray(shape, dtype, memory, 0, strides)
    panels = panels.view(named_dtype(stored_type)) if stored_type else panels
    groups, _, count, _, width = panels.shape
    depth = math.prod(shape[1:-1])
    for number in range(count):
        columns = weights[..., number * width : (number + 1) * width]
        panel = panels[:, :, number].reshape(groups, -1, width)
        columns[...] = panel[:, :depth, : columns.shape[-1]].reshape(columns.shape)


def packed(planner: Planner, weights: Array, width: int) -> Array:
    """`weights[group, ..., column]` as [group, panel, depth, column], the middle axes making up the depth."""
    return plain_panels(planner, PanelLayout.of(weights, width))


def converted(planner: Planner, weights: Array, dtype: np.dtype) -> Array:
    """The weights in another type, in the arena. Inside `Planner.prepare`, that copy is dropped afterwards."""
    if weights.dtype == dtype:
        return weights
    out = planner.empty(weights.shape, dtype, weights.order)
    apply(planner, Formula.of("cast", 1, dtype), [weights], out)
    return out
