"""Pools: the maximum, mean or sum of each window, and where each maximum lies."""

import itertools
import math
from typing import ClassVar, Literal

import numpy as np

from tilewright.convolution.geometry import Rounding, Window, slide, spread
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.jit import FLOAT32
from tilewright.kernels.reductions.pool import PoolOptions, pool, pool_indices
from tilewright.kernels.reductions.reduce import FLOAT32_TERMS, sum_type
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    AutoPad,
    DataFormat,
    common_type,
    image_order,
    integers,
    inverse,
    permuted,
)
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import fill, with_rows
from tilewright.routines.reduce import converted
from tilewright.routines.scatter import scatter_rows
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import maximum, typical

# Limits on the output's size. Without them, a tiny file could ask for a huge output by its padding alone.
_ALWAYS_PIXELS = 1 << 16
_MOST_GROWTH = 64
# Four pixels of up to two vectors take half of the 16 registers that every target has.
_NEIGHBOURS = 4
# A pixel at the edge takes as long as a whole tile, so on narrower maps tiles gain nothing.
_LEAST_WIDTH = 32


class Windowed(Operator):
    kernel: Ints
    strides: Ints | None = None
    pads_begin: Ints | None = None
    pads_end: Ints | None = None
    dilations: Ints | None = internal(None)
    auto_pad: AutoPad = "none"
    rounding_type: Literal["floor", "ceil"] = "floor"
    data_format: DataFormat = "NXC"
    ceil_past_input: bool = internal(False)
    """Whether rounding up may add a window that holds nothing but padding, as it does in oneDNN."""

    kinds: ClassVar[str] = FLOATS

    def window(self, shape: Shape) -> Window:
        size = permuted(shape, image_order(self.data_format, shape))[1:-1]
        rounding: Rounding = self.rounding_type
        if rounding == "ceil" and self.ceil_past_input:
            rounding = "ceil_past_input"
        # oneDNN's default is twelve ones, whatever the rank.
        dilations = None if self.dilations == (1,) * 12 else self.dilations
        pads = self.pads_begin, self.pads_end
        window = slide(size, self.kernel, self.strides, dilations, *pads, self.auto_pad, rounding)
        if math.prod(window.out_size) > maximum(_ALWAYS_PIXELS, _MOST_GROWTH * math.prod(size)):
            raise UnsupportedError(
                f"its padding turns an input of size {size} into an output of size {window.out_size}: "
                f"the most is {_ALWAYS_PIXELS:,} pixels, or {_MOST_GROWTH} for each of the input's."
            )
        return window

    def pooled(self, x: Spec) -> Spec:
        """The spec of the pool of `x`."""
        order = image_order(self.data_format, x.shape)
        shape = (x.shape[0], *self.window(x.shape).out_size, x.shape[order[-1]])
        return Spec(self.result_type(x.dtype), permuted(shape, inverse(order)))

    def result_type(self, dtype: np.dtype) -> np.dtype:
        return common_type(self.kinds, Spec(dtype, ()))

    def counted(self, window: Window) -> tuple[Shape, Shape]:
        """The input positions, from and to, that count toward a mean's divisor."""
        return (0,) * window.rank, window.size


class Averaging(Windowed):
    exclude_pad: bool
    counts_overhang: bool = internal(False)
    """Whether a mean that counts the padding also counts the taps that overhang the padding."""

    def counted(self, window: Window) -> tuple[Shape, Shape]:
        if self.exclude_pad:
            return super().counted(window)
        start = tuple(-before for before in window.padding)
        stop = tuple(size + after for size, after in zip(window.size, window.end_padding))
        if self.counts_overhang:
            # A window overhangs by less than a stride.
            stop = tuple(end + stride for end, stride in zip(stop, window.strides))
        return start, stop


def vectors_at_once(channels: int, lanes: int) -> int:
    """How many vectors of channels share each tap's address."""
    return next(count for count in (4, 3, 2, 1) if ceil_div(channels, lanes) % count == 0)


def _pixels_at_once(channels: int, lanes: int, width: int) -> int:
    """How many neighbours share the loops over a window, which take longer than a pixel of one or two vectors."""
    return _NEIGHBOURS if channels <= 2 * lanes and typical(width) >= _LEAST_WIDTH else 1


class Pooling(Windowed):
    mode: ClassVar[str]

    def infer(self, x: Spec) -> Spec:
        return self.pooled(x)

    def lower(self, site: Site, x: Array) -> Array:
        planner = site.planner
        window = self.window(x.shape)
        order = image_order(self.data_format, x.shape)
        x = with_rows(planner, x.transposed(order))
        out = site.output(order, gaps=True)
        dtype = self.result_type(x.dtype)
        channels = x.shape[-1]
        lanes = planner.target.lanes(dtype)
        vectors = vectors_at_once(channels, lanes)
        pixels = out.size // channels
        count_from, count_to = self.counted(window)
        taps_on_data = math.prod(map(min, window.taps, typical(window.size)))
        each = planner.share(pixels, taps_on_data * (2 + channels / lanes))
        is_long_sum = self.mode != "max" and math.prod(window.taps) > FLOAT32_TERMS
        total_type = sum_type(dtype) if is_long_sum else dtype
        epilogue_options, arguments = site.epilogue.transposed(out.shape, order).bind(planner, out.transposed(order), x)
        is_ragged = channels % lanes != 0
        neighbours = _pixels_at_once(channels, lanes, window.out_size[-1])
        options = PoolOptions(
            x.dtype, total_type, dtype, self.mode, window.rank, vectors, is_ragged, epilogue_options, neighbours
        )
        planner.call(
            planner.kernel(pool, options),
            ceil_div(pixels, each),
            x=x,
            each=each,
            count_from=count_from,
            count_to=count_to,
            window=window.arguments(),
            **arguments,
        )
        return out


class MaxPool(Pooling, kind="MaxPool", public=True):
    dilations: Ints | None = None

    mode = "max"
    kinds = NUMBERS


class SumPool(Pooling, kind="SumPool"):
    mode = "sum"


class AvgPool(Averaging, Pooling, kind="AvgPool", public=True):
    reads_levels: bool = internal(False)
    """Whether the input is 8-bit levels. Their means are float32, and the epilogue requantises them."""

    mode = "mean"

    @property
    def takes_epilogue(self) -> bool:  # type: ignore[override]
        return self.reads_levels

    def result_type(self, dtype: np.dtype) -> np.dtype:
        return FLOAT32 if self.reads_levels else super().result_type(dtype)


class MaxPoolIndices(Windowed, kind="MaxPoolIndices"):
    """Where each window's first maximum lies in the flattened NCX input. A window of nothing but padding gives -1."""

    column_major: bool = False
    """Whether the spatial axes are flattened with the first one innermost."""

    kinds = NUMBERS

    def infer(self, x: Spec) -> Spec:
        return Spec(np.dtype(np.int64), self.pooled(x).shape)

    def lower(self, site: Site, x: Array) -> Array:
        order = image_order(self.data_format, x.shape)
        space = order[1:-1]
        numbering = (0, order[-1], *(reversed(space) if self.column_major else space))
        out = site.output(order)
        steps = permuted(dense_strides(x.shape, numbering), order)
        locate_maxima(site.planner, x.transposed(order), self.window(x.shape), steps, out.transposed(order))
        return out

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        window = self.window(x.shape)
        shape = self.infer(Spec.of(x)).shape
        best = np.zeros(shape, x.dtype)
        where = np.full(shape, -1, np.int64)
        area = math.prod(window.size)
        numbers = np.arange(area).reshape(window.size, order="F" if self.column_major else "C")
        for tap in itertools.product(*(_taps_on_data(window, axis) for axis in range(window.rank))):
            sources, targets = zip(*(_under_tap(window, axis, place) for axis, place in enumerate(tap)))
            values = x[:, :, *sources]
            best_so_far = best[:, :, *targets]
            found = where[:, :, *targets]
            is_better = (found < 0) | (~(values <= best_so_far) & (best_so_far == best_so_far))
            np.copyto(best_so_far, values, where=is_better)
            np.copyto(found, numbers[sources], where=is_better)
        maps = np.arange(math.prod(shape[:2])).reshape(*shape[:2], *(1,) * window.rank)
        return np.where(where < 0, -1, where + maps * area)


def locate_maxima(planner: Planner, x: Array, window: Window, steps: Shape, out: Array) -> None:
    """Give each window of the channels-last `x` the dot product of `steps` with its first maximum's index."""
    channels = x.shape[-1]
    lanes = planner.target.lanes(out.dtype)
    pixels = math.prod(out.shape[:-1])
    taps_on_data = math.prod(map(min, window.taps, typical(window.size)))
    each = planner.share(pixels, taps_on_data * (2 + 2 * typical(channels) / lanes))
    vectors = vectors_at_once(channels, lanes)
    planner.call(
        planner.kernel(pool_indices, x.dtype, out.dtype, window.rank, vectors, channels % lanes != 0),
        ceil_div(pixels, each),
        x=with_rows(planner, x),
        out=out,
        window=window.arguments(),
        steps=steps,
        each=each,
    )


def _taps_on_data(window: Window, axis: int) -> list[int]:
    """The taps along an axis that fall inside the input in some window, in order."""
    size = window.size[axis]
    dilation = window.dilations[axis]
    taps: list[int] = []
    # From the last window to the first, ever later taps meet the input.
    for position in reversed(range(window.out_size[axis])):
        corner = position * window.strides[axis] - window.padding[axis]
        first = max(ceil_div(-corner, dilation), taps[-1] + 1 if taps else 0)
        taps += range(first, min(window.taps[axis], ceil_div(size - corner, dilation)))
    return taps


def _under_tap(window: Window, axis: int, tap: int) -> tuple[slice, slice]:
    """The inputs that a tap reads along an axis, and the outputs that it reads them for."""
    stride = window.strides[axis]
    shift = tap * window.dilations[axis] - window.padding[axis]
    first = max(0, ceil_div(-shift, stride))
    stop = max(first, min(window.out_size[axis], ceil_div(window.size[axis] - shift, stride)))
    return slice(first * stride + shift, stop * stride + shift, stride), slice(first, stop)


class MaxUnpool(Operator, kind="MaxUnpool"):
    """Puts pooled values back at their indices in a flattened NCX tensor of zeros."""

    kernel: Ints
    strides: Ints | None = None
    pads_begin: Ints | None = None
    pads_end: Ints | None = None

    value_inputs = size_inputs = (2,)

    def infer(self, x: Spec, indices: Spec, shape: Spec | None = None) -> Spec:
        common_type(INTEGERS, indices)
        if indices.shape != x.shape:
            raise InvalidArgumentError(f"the input has shape {x.shape}, but the indices have {indices.shape}.")
        size = permuted(x.shape, image_order("NCX", x.shape))[1:-1]
        window = spread(size, self.kernel, self.strides, None, self.pads_begin, self.pads_end)
        stated = (*x.shape[:2], *window.out_size) if shape is None else integers(shape, "output_shape")
        if len(stated) != x.rank or any(size < 0 for size in stated):
            raise InvalidArgumentError(f"output_shape is {stated}, but must be a shape of rank {x.rank}.")
        return Spec(x.dtype, stated)

    def lower(self, site: Site, x: Array, indices: Array, shape: Array | None = None) -> Array:
        planner = site.planner
        out = site.output()
        fill(planner, out)
        # As an unsigned number, a negative index is out of range, and does not count from the end.
        positions = converted(planner, indices, np.dtype(np.uint64)).view((*indices.shape, 1))
        scatter_rows(planner, positions, out.view((out.size,)), x, None)
        return out

    def evaluate(self, x: np.ndarray, indices: np.ndarray, shape: np.ndarray | None = None) -> np.ndarray:
        result = np.zeros(self.infer(*(Spec.of(y) for y in (x, indices, shape) if y is not None)).shape, x.dtype)
        strays = indices[(indices < 0) | (indices >= result.size)]
        if strays.size:
            raise InvalidArgumentError(f"index {strays[0]} is out of range for an output of shape {result.shape}.")
        result.put(indices, x)
        return result


class MaxRoiPool(Operator, kind="MaxRoiPool"):
    """The maximum of each cell of a grid over each region [image, x1, y1, x2, y2]. A cell outside the map gives 0."""

    pooled_shape: Ints
    spatial_scale: float = 1.0

    def infer(self, x: Spec, regions: Spec) -> Spec:
        if x.rank != 4 or regions.shape[1:] != (5,):
            raise InvalidArgumentError(
                f"the input and the regions have shapes {x.shape} and {regions.shape}, but need 4 axes and (n, 5)."
            )
        if len(self.pooled_shape) != 2 or min(self.pooled_shape) < 1:
            raise InvalidArgumentError(f"pooled_shape is {self.pooled_shape}, but must be two positive sizes.")
        return Spec(common_type(FLOATS, x, regions), (regions.shape[0], x.shape[1], *self.pooled_shape))

    def evaluate(self, x: np.ndarray, regions: np.ndarray) -> np.ndarray:
        result = np.zeros(self.infer(Spec.of(x), Spec.of(regions)).shape, x.dtype)
        for out, region in zip(result, regions):
            corners = region[1:] * self.spatial_scale
            if not 0 <= region[0] < len(x) or not (np.abs(corners) < 2**31).all():
                raise InvalidArgumentError(f"the region {region.tolist()} is out of range for {len(x)} images.")
            left, top, right, bottom = (int(corner + math.copysign(0.5, corner)) for corner in corners.tolist())
            for row, rows in enumerate(_cells(top, bottom, self.pooled_shape[0])):
                for column, columns in enumerate(_cells(left, right, self.pooled_shape[1])):
                    if (cell := x[int(region[0]), :, rows, columns]).size:
                        out[:, row, column] = cell.max((1, 2))
        return result


def _cells(first: int, last: int, count: int) -> list[slice]:
    # In float32, like ONNX Runtime: the rounding can widen a cell.
    edges = (np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)).tolist()
    return [slice(max(first + math.floor(a), 0), max(first + math.ceil(b), 0)) for a, b in zip(edges, edges[1:])]
