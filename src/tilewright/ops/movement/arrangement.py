"""Ops that copy a tensor's elements into a new arrangement: repeated, padded, or moved between depth and space."""

from functools import lru_cache
from typing import Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.kernels.sampling.positions import padded_positions
from tilewright.ops.checks import ANY, axes_of, common_type, integers
from tilewright.ops.movement.views import Span
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import copy, order_like, unfold_depth
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.resample import Table, Taps, check_table, resample, resampled
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open, maximum, minimum

_Repeating = Literal["reflect", "edge", "wrap"]
"""The modes of Pad that repeat the input's own elements."""


class Tile(Operator, kind="Tile"):
    value_inputs = size_inputs = (1,)

    def infer(self, x: Spec, repeats: Spec) -> Spec:
        counts = integers(repeats, "repeats")
        if len(counts) != x.rank or any(count < 0 for count in counts):
            raise InvalidArgumentError(f"repeats is {counts}, but needs a count for each axis of shape {x.shape}.")
        return Spec(x.dtype, tuple(count * size for count, size in zip(counts, x.shape)))

    def lower(self, site: Site, x: Array, repeats: Array) -> Array:
        shape = site.specs[0].shape
        if all(size in (1, whole) for size, whole in zip(x.shape, shape)):
            return x.broadcast(shape)
        out = site.joined(order_like(x, shape))
        once = [n for size in x.shape for n in (1, size)]
        copies = [n for size, whole in zip(x.shape, shape) for n in (whole // size, size)]
        copy(site.planner, x.view(once), out.view(copies))
        return out

    def evaluate(self, x: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.tile(x, repeats.reshape(-1).tolist())


class Blocks(Operator):
    """Relates a deep image to a wide one, each of whose square blocks holds the channels of one deep pixel."""

    blocksize: int
    mode: Literal["DCR", "CRD"] = "DCR"
    """Whether a deep pixel's channels count by the place in the block first (DCR), or by the wide channel (CRD)."""

    def check(self, x: Spec) -> None:
        if x.rank != 4 or self.blocksize < 1:
            raise InvalidArgumentError(
                f"it needs 4 axes and a positive blocksize, but has shape {x.shape} and blocksize {self.blocksize}."
            )

    def split_depth(self, deep: Shape) -> tuple[Shape, Shape]:
        """The deep shape with its channels split, and the order that makes that [n, c, y, block y, x, block x]."""
        batch, depth, height, width = deep
        side = self.blocksize
        if self.mode == "DCR":
            return (batch, side, side, depth // side**2, height, width), (0, 3, 4, 1, 5, 2)
        return (batch, depth // side**2, side, side, height, width), (0, 1, 4, 2, 5, 3)

    def views(self, deep: Array, wide: Array) -> tuple[Array, Array]:
        shape, order = self.split_depth(deep.shape)
        deep = deep.view(shape).transposed(order)
        return deep, wide.view(deep.shape)


class DepthToSpace(Blocks, kind="DepthToSpace"):
    def infer(self, x: Spec) -> Spec:
        self.check(x)
        batch, depth, height, width = x.shape
        side = self.blocksize
        if depth % side**2:
            raise InvalidArgumentError(f"the input's {depth} channels do not fill blocks of {side} by {side}.")
        return Spec(x.dtype, (batch, depth // side**2, height * side, width * side))

    def lower(self, site: Site, x: Array) -> Array:
        out = site.joined(order_like(x, site.specs[0].shape))
        deep, wide = (view.transposed((0, 2, 4, 1, 3, 5)) for view in self.views(x, out))
        unfold_depth(site.planner, deep, wide)
        return out

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        shape, order = self.split_depth(x.shape)
        return x.reshape(shape).transpose(order).reshape(self.infer(Spec.of(x)).shape)


class SpaceToDepth(Blocks, kind="SpaceToDepth"):
    def infer(self, x: Spec) -> Spec:
        self.check(x)
        batch, channels, height, width = x.shape
        side = self.blocksize
        if height % side or width % side:
            raise InvalidArgumentError(f"a map of {height} by {width} is not made of blocks of {side} by {side}.")
        return Spec(x.dtype, (batch, channels * side**2, height // side, width // side))

    def lower(self, site: Site, x: Array) -> Array:
        out = site.joined(order_like(x, site.specs[0].shape))
        deep, wide = self.views(out, x)
        copy(site.planner, wide, deep)
        return out

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        out = np.empty(self.infer(Spec.of(x)).shape, x.dtype)
        shape, order = self.split_depth(out.shape)
        deep = out.reshape(shape).transpose(order)
        deep[...] = x.reshape(deep.shape)
        return out


class Pad(Operator, kind="Pad"):
    """Pads the `axes`. `pads` lists their beginnings and then their ends. A negative pad crops, before any padding."""

    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    value: float = 0.0
    """The constant, unless an input gives it."""

    value_inputs = (1, 3)
    size_inputs = (1,)

    def infer(self, x: Spec, pads: Spec, value: Spec | None = None, axes: Spec | None = None) -> Spec:
        if value is not None and any(size != 1 for size in value.shape):
            raise InvalidArgumentError(f"the constant has shape {value.shape}, but must be one number.")
        widths = pad_widths(x.rank, pads, axes)
        shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths))
        if any(size < 0 for size in shape):
            raise InvalidArgumentError(f"the pads {widths} crop more than the shape {x.shape} holds.")
        if self.mode != "constant" and 0 not in shape and not all(kept.length for kept in map(_kept, x.shape, widths)):
            raise InvalidArgumentError(f"the pads {widths} leave nothing of the shape {x.shape} to pad with.")
        return Spec(common_type(ANY, x, value), shape)

    def lower(self, site: Site, x: Array, pads: Array, value: Array | None = None, axes: Array | None = None) -> Array:
        planner = site.planner
        shape = site.specs[0].shape
        widths = pad_widths(x.rank, Spec.of_array(pads), axes and Spec.of_array(axes))
        for axis, kept in enumerate(map(_kept, x.shape, widths)):
            x = x.sliced(axis, kept.start, kept.stop)
        if not any(before > 0 or after > 0 for before, after in widths):
            return x
        order = order_like(x, shape)
        if self.mode != "constant":
            out = site.output(order, gaps=True)
            tables = {
                order.index(axis): _planned_table(planner, self.mode, x.shape[axis], *added)
                for axis, added in _added(widths).items()
            }
            resample(planner, x.transposed(order), tables, out.transposed(order), Epilogue())
            return out
        inside = out = site.joined(order)
        constant = Array.of(np.array(self.value).astype(x.dtype)) if value is None else value.view(())
        for axis in out.order:
            start = minimum(maximum(widths[axis][0], 0), shape[axis])
            copy(planner, constant, inside.sliced(axis, 0, start))
            copy(planner, constant, inside.sliced(axis, start + x.shape[axis], shape[axis]))
            inside = inside.sliced(axis, start, start + x.shape[axis])
        copy(planner, x, inside)
        return out

    def evaluate(
        self, x: np.ndarray, pads: np.ndarray, value: np.ndarray | None = None, axes: np.ndarray | None = None
    ) -> np.ndarray:
        widths = pad_widths(x.ndim, Spec.of(pads), None if axes is None else Spec.of(axes))
        shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
        x = x[tuple(slice(kept.start, kept.stop) for kept in map(_kept, x.shape, widths))]
        if self.mode != "constant" and 0 not in shape:
            return resampled(
                x, {axis: _padded(self.mode, x.shape[axis], *added) for axis, added in _added(widths).items()}
            )
        out = np.full(shape, self.value if value is None else value.reshape(()), x.dtype)
        out[tuple(slice(max(before, 0), max(before, 0) + size) for size, (before, _) in zip(x.shape, widths))] = x
        return out


def pad_widths(rank: int, pads: Spec, axes: Spec | None = None) -> list[tuple[int, int]]:
    """What a Pad adds before and after each axis."""
    numbers = integers(pads, "pads")
    padded = axes_of(integers(axes, "axes") if axes else range(rank), rank)
    if len(numbers) != 2 * len(padded):
        raise InvalidArgumentError(f"pads is {numbers}, but needs a beginning and an end for the axes {padded}.")
    widths = dict(zip(padded, zip(numbers, numbers[len(padded) :])))
    return [widths.get(axis, (0, 0)) for axis in range(rank)]


def _kept(size: int, width: tuple[int, int]) -> Span:
    """The positions of an axis that its negative pads leave."""
    return Span(maximum(-width[0], 0), maximum(size + minimum(width[1], 0), 0))


def _added(widths: list[tuple[int, int]]) -> dict[int, tuple[int, int]]:
    """For each axis that is padded, the positions that are added before it and after it."""
    return {
        axis: (maximum(before, 0), maximum(after, 0))
        for axis, (before, after) in enumerate(widths)
        if before > 0 or after > 0
    }


def _planned_table(planner: Planner, mode: _Repeating, size: int, before: int, after: int) -> Table:
    """The table of a padded axis. With open sizes, each run makes it."""
    if not is_open(size, before, after):
        return Table(Array.of(_padded(mode, int(size), int(before), int(after)).positions), None)
    length = before + size + after
    check_table(size, length)
    positions = planner.empty((1, length), INT64)
    each = planner.share(length, 2)
    kernel = planner.kernel(padded_positions, mode)
    planner.call(kernel, ceil_div(length, each), positions=positions, size=size, before=before, each=each)
    return Table(positions, None)


@lru_cache(maxsize=32)
def _padded(mode: _Repeating, size: int, before: int, after: int) -> Taps:
    check_table(size, before + size + after)
    return Taps(np.pad(np.arange(size, dtype=np.int64), (before, after), mode)[None])
