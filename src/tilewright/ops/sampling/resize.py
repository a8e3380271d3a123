"""Resizing by nearest, linear or cubic interpolation, as oneDNN and ONNX each describe it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32, FLOAT64
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.sampling.positions import MOST_SCALED_SIZE, Filter
from tilewright.ops.attributes import Floats, Ints
from tilewright.ops.checks import ANY, INTEGERS, NUMBERS, DataFormat, axes_of, common_type, image_order, integers
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.sampling.positions import Stretch, computed_table, coordinates, taps
from tilewright.routines.elementwise import apply, fill, order_like
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.resample import Table, check_table, resample, resampled
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import is_open, maximum
from tilewright.sizes.unknown import another_unknown, is_unknown

Stretches = dict[int, Stretch]
_CROP = "tf_crop_and_resize"
# In lengths of the axis. Below this no coordinate overflows, so each becomes a position inside the input.
_FARTHEST_CROP = 2**31


class Resizing(Operator):
    """An op that stretches some axes with one filter. Any inputs after the first say by how much."""

    takes_epilogue = True
    value_inputs: ClassVar[tuple[int, ...]] = (1, 2, 3)

    def filter(self) -> Filter:
        raise NotImplementedError

    def stretches(self, shape: Shape, *lists: Spec | None) -> Stretches:
        raise NotImplementedError

    @property
    def blends(self) -> bool:
        """Whether the op sums several inputs for a result. The order of that sum follows the input's layout."""
        return self.filter().mode != "nearest"

    @property
    def crops(self) -> bool:
        return self.filter().coordinates == _CROP

    def outside(self) -> float:
        """The result wherever a crop leaves the input."""
        return 0

    def scale_in_data(self, planner: Planner, x: Array, axis: int, lists: Sequence[Array | None]) -> Array | None:
        """The scale of an axis as a scalar, if only the run knows it."""
        return None

    def result(self, x: Spec, *lists: Spec | None) -> Spec:
        shape = list(x.shape)
        for axis, stretch in self.stretches(x.shape, *lists).items():
            if stretch.out_size and not stretch.size:
                raise InvalidArgumentError(f"axis {axis} of shape {x.shape} is empty, so it cannot be stretched.")
            shape[axis] = stretch.out_size
        return Spec(common_type(NUMBERS if self.blends else ANY, x), tuple(shape))

    def lower(self, site: Site, x: Array, *lists: Array | None) -> Array:
        planner = site.planner
        shape = site.specs[0].shape
        order = order_like(x, shape)
        result = site.output(order, gaps=True)
        epilogue = site.epilogue.transposed(shape, order)
        known = lists[: len(self.value_inputs)]
        changed = self._changed(x.shape, [array and Spec.of_array(array) for array in known])
        margins = self._margins(changed)
        tables = {order.index(axis): self._table(planner, x, axis, stretch, lists) for axis, stretch in changed.items()}
        x = x.transposed(order)
        out = result.transposed(order)
        planner.step.algorithm = self.filter().mode
        if not margins and not self._rounds(x.dtype):
            resample(planner, x, tables, out, epilogue)
            return result

        if self._rounds(x.dtype):
            original = x
            x = planner.empty(x.shape, FLOAT64)
            apply(planner, Formula.of("cast", 1, FLOAT64), [original], x)
            epilogue = epilogue.after(_rounded(original.dtype))
        blended = planner.empty(out.shape, x.dtype)
        resample(planner, x, tables, blended, Epilogue())
        for axis, start, stop in margins:
            fill(planner, blended.sliced(order.index(axis), start, stop), self.outside())
        apply(planner, epilogue.formula, [blended, *epilogue.operands], out)
        return result

    def evaluate(self, x: np.ndarray, *lists: np.ndarray | None) -> np.ndarray:
        shape = self.result(Spec.of(x), *_specs(lists)).shape
        if 0 in shape:
            return np.empty(shape, x.dtype)
        changed = self._changed(x.shape, _specs(lists))
        result = resampled(x, {axis: taps(self.filter(), stretch) for axis, stretch in changed.items()})
        for axis, start, stop in self._margins(changed):
            np.moveaxis(result, axis, 0)[start:stop] = self.outside()
        return _rounded(x.dtype).compute(result.astype(FLOAT64)) if self._rounds(x.dtype) else result.astype(x.dtype)

    def _rounds(self, dtype: np.dtype) -> bool:
        return dtype.kind != "f" and self.blends

    def _changed(self, shape: Shape, lists: Sequence[Spec | None]) -> Stretches:
        return {axis: stretch for axis, stretch in self.stretches(shape, *lists).items() if not stretch.is_identity}

    def _table(self, planner: Planner, x: Array, axis: int, stretch: Stretch, lists: Sequence[Array | None]) -> Table:
        """The table of an axis. It is a constant, unless it follows open sizes or the data."""
        how = self.filter()
        dtype = FLOAT64 if self._rounds(x.dtype) else x.dtype
        over = self.scale_in_data(planner, x, axis, lists)
        if over is None and (self.crops or not is_open(*stretch[:4])):
            return Table.of(taps(how, stretch.pinned()), dtype)
        if over is None:
            scale = stretch.over
            over = Array.of(np.array(scale)) if isinstance(scale, float) else planner.numbers([scale], ())
        return computed_table(planner, how, stretch, over, dtype)

    def _margins(self, stretches: Stretches) -> list[tuple[int, int, int]]:
        """The axis, start and stop of each slab that lies outside a crop."""
        margins = []
        for axis, stretch in stretches.items() if self.crops else ():
            stretch = stretch.pinned()
            check_table(stretch.size, stretch.out_size)
            places = coordinates(self.filter(), stretch)
            inside = np.flatnonzero((places >= 0) & (places <= stretch.size - 1)).tolist()
            first, stop = (inside[0], inside[-1] + 1) if inside else (0, 0)
            margins += [(axis, 0, first), (axis, stop, stretch.out_size)]
        return margins


class Interpolate(Resizing, kind="Interpolate", public=True):
    """oneDNN's resize of the spatial axes. Sizes, from the second input or else the attribute, win over scales."""

    mode: Literal["nearest", "linear", "bilinear", "trilinear"]
    coordinate_transformation_mode: Literal["half_pixel", "align_corners"] = "half_pixel"
    sizes: Ints | None = None
    scales: Floats | None = None
    data_format: DataFormat = "NXC"

    size_inputs = (1,)

    def infer(self, x: Spec, sizes: Spec | None = None) -> Spec:
        return self.result(x, sizes)

    def filter(self) -> Filter:
        mode = "nearest" if self.mode == "nearest" else "linear"
        return Filter(mode, self.coordinate_transformation_mode, "round_prefer_ceil")

    def stretches(self, shape: Shape, *lists: Spec | None) -> Stretches:
        axes = image_order(self.data_format, shape)[1:-1]
        sizes = integers(lists[0], "sizes") if lists and lists[0] else self.sizes
        if not sizes and not self.scales:
            raise InvalidArgumentError("it needs either sizes or scales.")
        if not sizes:
            scales = _one_for_each(self.scales, axes, "scales")
            sizes = tuple(_scaled(shape[axis], scale) for axis, scale in zip(axes, scales))
        return {axis: _to_size(shape[axis], size) for axis, size in zip(axes, _one_for_each(sizes, axes, "sizes"))}


class Resize(Resizing, kind="Resize"):
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ] = "half_pixel"
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"] = "round_prefer_floor"
    """`simple` is the rule before opset 11: down when the axis grows, and up when it shrinks."""
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coeff_a: float = -0.75
    extrapolation_value: float = 0.0
    axes: Ints | None = None
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch"

    size_inputs = (3,)

    @property
    def keeps_aspect_ratio(self) -> bool:
        return self.keep_aspect_ratio_policy != "stretch"

    def infer(self, x: Spec, roi: Spec | None = None, scales: Spec | None = None, sizes: Spec | None = None) -> Spec:
        if x.dtype.kind in INTEGERS and self.crops:
            if not np.iinfo(x.dtype).min <= self.extrapolation_value <= np.iinfo(x.dtype).max:
                raise InvalidArgumentError(f"extrapolation_value is {self.extrapolation_value}, which is no {x.dtype}.")
        return self.result(x, roi, scales, sizes)

    def filter(self) -> Filter:
        options = (self.nearest_mode, self.antialias, self.exclude_outside, self.cubic_coeff_a)
        how = Filter(self.mode, self.coordinate_transformation_mode, *options)
        # A coordinate on the border of two pixels goes to one or the other by its rounding error. Models were trained
        # and tested with those errors in float32.
        return how._replace(precision=FLOAT32, ratio="scale") if self.mode == "nearest" else how

    def outside(self) -> float:
        return self.extrapolation_value

    def stretches(self, shape: Shape, *lists: Spec | None) -> Stretches:
        # An empty list stands for one that is left out.
        roi, scales, sizes, *_ = (x if x and math.prod(x.shape) else None for x in (*lists, None, None, None))
        axes = axes_of(self.axes or range(len(shape)), len(shape))
        lengths = [shape[axis] for axis in axes]
        if sizes and not scales:
            stretches = self._to_sizes(lengths, _one_for_each(integers(sizes, "sizes"), axes, "sizes"))
        elif scales and not sizes:
            factors = _one_for_each(_numbers(scales), axes, "scales")
            stretches = [Stretch(size, _scaled(size, scale), scale) for size, scale in zip(lengths, factors)]
        else:
            raise InvalidArgumentError("it needs either scales or sizes, and not both.")
        if self.crops:
            box = _numbers(roi) if roi else []
            if len(box) != 2 * len(axes) or not all(abs(edge) < _FARTHEST_CROP for edge in box):
                raise InvalidArgumentError(
                    f"roi is {box}, but needs a start and an end, as fractions, of the axes {axes}."
                )
            stretches = [s._replace(crop=crop) for s, crop in zip(stretches, zip(box, box[len(axes) :]))]
        elif all(stretch.out_size == stretch.size for stretch in stretches):
            # Scales that change no size leave the input as it is, as in ONNX Runtime.
            stretches = [Stretch(length, length, 1) for length in lengths]
        return dict(zip(axes, stretches))

    def _to_sizes(self, lengths: Sequence[int], sizes: Sequence[int]) -> list[Stretch]:
        stretches = [_to_size(length, size) for length, size in zip(lengths, sizes)]
        if self.keeps_aspect_ratio:
            choose = min if self.keep_aspect_ratio_policy == "not_larger" else max
            _, _, over, under, _ = choose(stretches, key=lambda s: s.over / s.under)
            stretches = [Stretch(length, int(length * over / under + 0.5), over, under) for length in lengths]
        return stretches


class Upsample(Resizing, kind="Upsample"):
    """torch's interpolation of the axes after the channels. It multiplies positions by a step, both in float32."""

    mode: Literal["nearest", "nearest-exact", "linear", "cubic"]
    align_corners: bool = False
    scales: Floats | None = None
    """The scales that set the step. Without them, the ratio of the sizes sets it."""

    size_inputs = (1,)

    def infer(self, x: Spec, sizes: Spec) -> Spec:
        return self.result(x, sizes)

    def filter(self) -> Filter:
        if self.mode.startswith("nearest"):
            origin = "asymmetric" if self.mode == "nearest" else "tf_half_pixel_for_nn"
            return Filter("nearest", origin, "floor", precision=FLOAT32, ratio="step")
        origin = "asymmetric" if self.align_corners else "half_pixel"
        return Filter(self.mode, origin, "floor", precision=FLOAT32, ratio="step")

    def stretches(self, shape: Shape, *lists: Spec | None) -> Stretches:
        assert lists[0] is not None
        axes = tuple(range(2, len(shape)))
        stretches = {}
        sizes = _one_for_each(integers(lists[0], "sizes"), axes, "sizes")
        for axis, size, scale in zip(axes, sizes, self.scales or [None] * len(axes)):
            if self.align_corners:
                stretches[axis] = Stretch(shape[axis], size, maximum(size - 1, 1), shape[axis] - 1)
            elif scale:
                stretches[axis] = Stretch(shape[axis], size, scale)
            else:
                stretches[axis] = Stretch(shape[axis], size, maximum(size, 1), shape[axis])
        return stretches


def _specs(lists: Sequence[np.ndarray | None]) -> list[Spec | None]:
    return [None if x is None else Spec.of(x) for x in lists]


def _numbers(x: Spec) -> list[float]:
    assert x.value is not None
    return x.value.astype(FLOAT64).reshape(-1).tolist()


def _one_for_each(values: Any, axes: Shape, name: str) -> Sequence[Any]:
    if len(values) != len(axes):
        raise InvalidArgumentError(f"{name} is {tuple(values)}, but needs one number for each of the axes {axes}.")
    return tuple(values)


def _scaled(size: int, scale: float) -> int:
    """floor(size * scale). The product is rounded to float32, as the scale was, so that 0.7 of 10 is 7."""
    if scale > 0 and is_unknown(size):
        return another_unknown(size)
    if 0 < scale < 2**24 and is_open(size):
        ratio = _as_ratio(scale)
        # Below this bound, rounding never takes a fractional product up to an integer.
        if ratio is not None and size * ratio.numerator < 2**22:
            return size * ratio.numerator // ratio.denominator
    if scale != 1 and not 0 < scale < MOST_SCALED_SIZE / max(size, 1):
        raise InvalidArgumentError(f"the scale {scale} must be positive, and give a size that a tensor can have.")
    return size if scale == 1 else int(np.float32(size * float(np.float32(scale))))


def _as_ratio(scale: float) -> Fraction | None:
    """The simple fraction that a scale stands for, unless rounding could take an integer product below itself."""
    rounded = Fraction(float(np.float32(scale)))
    ratio = rounded.limit_denominator(2**10)
    return ratio if ratio and -(2**-25) < rounded / ratio - 1 <= 2**-24 else None


def _to_size(size: int, out_size: int) -> Stretch:
    if out_size < 0:
        raise InvalidArgumentError(f"the size {out_size} is negative.")
    return Stretch(size, out_size, out_size, size or 1)


def _rounded(dtype: np.dtype) -> Formula:
    """A formula that rounds float64 to the nearest integer that `dtype` holds."""
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up to a float that is out of their range.
    high = float(limits.max) if dtype.itemsize < 8 else math.nextafter(limits.max, 0)
    formula = Formula.of("round").then(Formula.of("at_least", 1, float(limits.min)))
    return formula.then(Formula.of("at_most", 1, high)).then(Formula.of("cast", 1, dtype))
