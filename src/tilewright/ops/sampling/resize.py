"""Resizing by nearest, linear or cubic interpolation, as oneDNN and ONNX each describe it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT64
from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.attributes import Floats, Ints
from tilewright.ops.checks import ANY, INTEGERS, NUMBERS, DataFormat, axes_of, common_type, image_order, integers
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.sampling.positions import Filter, Stretch, coordinates, taps
from tilewright.routines.elementwise import apply, fill, order_like
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.resample import Table, Taps, check_table, open_tables, resample, resampled
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import is_open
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

    def outside(self) -> float:
        """The result wherever a crop leaves the input."""
        return 0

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
        tables, margins = self._planned_tables(planner, x, lists)
        tables = {order.index(axis): table for axis, table in tables.items()}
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
        tables, margins = self._tables(x.shape, lists)
        result = resampled(x, tables)
        for axis, start, stop in margins:
            np.moveaxis(result, axis, 0)[start:stop] = self.outside()
        return _rounded(x.dtype).compute(result.astype(FLOAT64)) if self._rounds(x.dtype) else result.astype(x.dtype)

    def _rounds(self, dtype: np.dtype) -> bool:
        return dtype.kind != "f" and self.blends

    def _planned_tables(
        self, planner: Planner, x: Array, lists: Sequence[Array | None]
    ) -> tuple[dict[int, Table], list[tuple[int, int, int]]]:
        """`_tables`, for a plan. Each plan fills the tables that follow open sizes, if the tap count is fixed."""
        how = self.filter()
        dtype = FLOAT64 if self._rounds(x.dtype) else x.dtype
        stretches = self.stretches(x.shape, *(array and Spec.of_array(array) for array in lists))
        changed = {axis: stretch for axis, stretch in stretches.items() if not stretch.is_identity}
        if not any(is_open(stretch.size, stretch.out_size) for stretch in changed.values()):
            tables, margins = self._sampled(changed)
        elif how.antialias or how.coordinates == _CROP:
            shape = tuple(int(size) if axis in changed else size for axis, size in enumerate(x.shape))
            tables, margins = self._tables(shape, [array and array.numpy() for array in lists])
        else:
            for stretch in changed.values():
                check_table(stretch.size, stretch.out_size, how.taps)
            shapes = {axis: (how.taps, stretch.out_size) for axis, stretch in changed.items()}
            make = partial(self._tables_for, tuple(changed), tuple(array is not None for array in lists))
            inputs = [planner.numbers(x.shape, (x.rank,)), *(array for array in lists if array is not None)]
            return open_tables(planner, make, inputs, shapes, dtype), []
        return {axis: Table.of(table, dtype) for axis, table in tables.items()}, margins

    def _tables_for(
        self, axes: Sequence[int], is_given: Sequence[bool], shape: np.ndarray, *arrays: np.ndarray
    ) -> dict[int, Taps]:
        given = iter(arrays)
        how = self.filter()
        stretches = self.stretches(
            tuple(shape.tolist()), *[Spec.of(next(given)) if each else None for each in is_given]
        )
        return {axis: taps(how, stretches[axis]) for axis in axes}

    def _tables(
        self, shape: Shape, lists: Sequence[np.ndarray | None]
    ) -> tuple[dict[int, Taps], list[tuple[int, int, int]]]:
        """The table of each axis that changes, and the axis, start and stop of each slab that lies outside a crop."""
        stretches = self.stretches(shape, *_specs(lists))
        return self._sampled({axis: stretch for axis, stretch in stretches.items() if not stretch.is_identity})

    def _sampled(self, stretches: Stretches) -> tuple[dict[int, Taps], list[tuple[int, int, int]]]:
        how = self.filter()
        tables = {}
        margins = []
        for axis, stretch in stretches.items():
            stretch = stretch._replace(size=int(stretch.size), out_size=int(stretch.out_size))
            tables[axis] = taps(how, stretch)
            if how.coordinates == _CROP:
                places = coordinates(how, stretch)
                inside = np.flatnonzero((places >= 0) & (places <= stretch.size - 1)).tolist()
                first, stop = (inside[0], inside[-1] + 1) if inside else (0, 0)
                margins += [(axis, 0, first), (axis, stop, stretch.out_size)]
        return tables, margins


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
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == _CROP

    @property
    def keeps_aspect_ratio(self) -> bool:
        return self.keep_aspect_ratio_policy != "stretch"

    def infer(self, x: Spec, roi: Spec | None = None, scales: Spec | None = None, sizes: Spec | None = None) -> Spec:
        if x.dtype.kind in INTEGERS and self.crops:
            if not np.iinfo(x.dtype).min <= self.extrapolation_value <= np.iinfo(x.dtype).max:
                raise InvalidArgumentError(f"extrapolation_value is {self.extrapolation_value}, which is no {x.dtype}.")
        return self.result(x, roi, scales, sizes)

    def filter(self) -> Filter:
        # A coordinate on the border of two pixels goes to one or the other by its rounding error. Models were trained
        # and tested with those errors in float32.
        precision = np.float32 if self.mode == "nearest" else np.float64
        options = (self.nearest_mode, self.antialias, self.exclude_outside, self.cubic_coeff_a, precision)
        return Filter(self.mode, self.coordinate_transformation_mode, *options)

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
        if self.mode == "nearest":
            return [s if is_open(s.over, s.under) else Stretch(s.size, s.out_size, s.over / s.under) for s in stretches]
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
            return Filter("nearest", origin, "floor", precision=np.float32)
        return Filter(self.mode, "asymmetric" if self.align_corners else "half_pixel", "floor", precision=np.float32)

    def stretches(self, shape: Shape, *lists: Spec | None) -> Stretches:
        assert lists[0] is not None
        axes = tuple(range(2, len(shape)))
        stretches = {}
        sizes = _one_for_each(integers(lists[0], "sizes"), axes, "sizes")
        for axis, size, scale in zip(axes, sizes, self.scales or [None] * len(axes)):
            if is_open(shape[axis], size) and shape[axis] != size:
                # The step is worked out for each plan, with the tables.
                stretches[axis] = Stretch(shape[axis], size, size, shape[axis])
                continue
            if self.align_corners:
                step = (shape[axis] - 1) / (size - 1) if size > 1 else 0
            else:
                step = 1 / scale if scale else shape[axis] / max(size, 1)
            stretches[axis] = Stretch(shape[axis], size, 1, float(np.float32(step)))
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
    if scale != 1 and not 0 < scale < 2**62 / max(size, 1):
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
