"""What each op that works on neighbourhoods does to the axes of its input. Any other op cannot be tiled."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.convolution.geometry import Window
from tilewright.dask.reach import AxisMap, ResizeMap, TransposedWindowMap, WindowMap
from tilewright.errors import UnsupportedError
from tilewright.jit import FLOAT32
from tilewright.ops import casts, convolution, normalisation, pooling, reduction
from tilewright.ops.blocked_weights import NarrowMatMul
from tilewright.ops.checks import axis_of, integers, inverse
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.integer_products import IntegerProduct
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement import arrangement, indexing, shapes, views
from tilewright.ops.operator import Operator, Spec
from tilewright.ops.sampling.positions import applied_scale
from tilewright.ops.sampling.resize import Resizing
from tilewright.ops.softmax import RowWise
from tilewright.runtime.array import Shape

# A tile starts on a multiple of a scale's denominator. A large one is a ratio of odd sizes, or 1/3 in float32.
_LARGEST_DENOMINATOR = 64
_WHOLE_IMAGE_COORDINATES = ("align_corners", "tf_crop_and_resize")


class Use(NamedTuple):
    """An op reading the image as one of its inputs."""

    inputs: Sequence[Any]
    """The specs of all the op's inputs, with None for one that is left out."""
    number: int
    """Which input is the image."""
    axes: Shape
    """The axes of that input that tiles are cut along."""
    out: Spec

    @property
    def x(self) -> Spec:
        spec: Spec = self.inputs[self.number]
        return spec

    def optional(self, number: int) -> Spec | None:
        return self.inputs[number] if number < len(self.inputs) else None


@dataclass(frozen=True)
class Effect:
    """What an op does to the axes of an input. `maps` resample them, and `places` give their numbers in the output.

    An axis that is in neither table is unchanged.
    """

    maps: Mapping[int, AxisMap] = field(default_factory=dict)
    places: Mapping[int, int] = field(default_factory=dict)


def effect_of(operator: Operator, use: Use) -> Effect:
    rule = next((_RULES[kind] for kind in type(operator).__mro__ if kind in _RULES), None)
    if rule is None:
        raise UnsupportedError("it is not known to work on neighbourhoods alone.")
    if use.number and rule not in (_elementwise, _concat):
        raise UnsupportedError(f"its input {use.number} depends on the image, which only its first input may.")
    return rule(operator, use)


def _refuse_along(axes: Collection[int], use: Use) -> None:
    if tiled := set(axes).intersection(use.axes):
        axis = min(tiled)
        name = f"axis {use.axes.index(axis) + 1}" if axis != use.axes[0] else "the batch"
        raise UnsupportedError(f"it is global: it works along the whole of {name} of the array.")


def _refuse_per_pixel_parameters(shapes: Sequence[Shape], use: Use) -> None:
    """Operands that are not the image have to be the same at every pixel."""
    for shape in shapes:
        if any(axis - use.x.rank >= -len(shape) and shape[axis - use.x.rank] != 1 for axis in use.axes):
            raise UnsupportedError(f"its parameter of shape {shape} differs from pixel to pixel.")


def _along(axes: Collection[int], use: Use) -> Effect:
    """The effect of an op that works along `axes`, and may drop them."""
    _refuse_along(axes, use)
    dropped = axes if use.out.rank < use.x.rank else ()
    return Effect(places={axis: axis - sum(other < axis for other in dropped) for axis in use.axes})


def _elementwise(operator: Elementwise, use: Use) -> Effect:
    if operator.aligned(*filter(None, use.inputs))[use.number] != use.x.shape:
        raise UnsupportedError("a parameter of it depends on the image.")
    return Effect(places={axis: axis + use.out.rank - use.x.rank for axis in use.axes})


def _concat(operator: indexing.Concat, use: Use) -> Effect:
    return _along([axis_of(operator.axis, use.x.rank)], use)


def _sliding(kind: type[WindowMap | TransposedWindowMap], window: Window) -> Effect:
    axes = enumerate(zip(window.strides, window.taps, window.dilations, window.padding), 2)
    return Effect({axis: kind(stride, (taps - 1) * gap + 1, padding) for axis, (stride, taps, gap, padding) in axes})


def _convolution(operator: convolution.Convolving, use: Use) -> Effect:
    _refuse_along([1], use)
    kind = TransposedWindowMap if isinstance(operator, convolution.ConvTranspose) else WindowMap
    return _sliding(kind, operator.problem(use.x, use.inputs[1]).window)


def _blocks(operator: arrangement.Blocks, use: Use) -> Effect:
    _refuse_along([1], use)
    kind = TransposedWindowMap if isinstance(operator, arrangement.DepthToSpace) else WindowMap
    return Effect(dict.fromkeys((2, 3), kind(operator.blocksize, operator.blocksize)))


def _pad(operator: arrangement.Pad, use: Use) -> Effect:
    widths = arrangement.pad_widths(use.x.rank, use.inputs[1], use.optional(3))
    if operator.mode == "wrap":
        _refuse_along([axis for axis, width in enumerate(widths) if max(width) > 0], use)
    maps = {}
    for axis, (before, after) in enumerate(widths):
        mirrored = 0 if operator.mode == "constant" else abs(before) + abs(after)
        maps[axis] = WindowMap(padding=before, mirrored=mirrored)
    return Effect(maps)


def _slice(operator: views.Slice, use: Use) -> Effect:
    spans = views.spans_of(use.x.shape, *(spec and spec.value for spec in use.inputs[1:]))
    # The steps are read from the input, because a span of one element does not keep its own.
    given = use.optional(4)
    steps = dict(zip(spans, integers(given, "steps") if given else [1] * len(spans)))
    _refuse_along([axis for axis, step in steps.items() if step < 0], use)
    return Effect({axis: WindowMap(step, padding=-spans[axis].start) for axis, step in steps.items()})


def _resize(operator: Resizing, use: Use) -> Effect:
    how = operator.filter()
    maps = {}
    for axis, stretch in operator.stretches(use.x.shape, *use.inputs[1:]).items():
        scale = applied_scale(how, stretch)
        if scale == 1 and stretch.size == stretch.out_size and stretch.crop == (0, 1):
            continue
        if how.coordinates in _WHOLE_IMAGE_COORDINATES:
            raise UnsupportedError(f"with {how.coordinates}, where a pixel samples depends on the whole image's size.")
        if scale.denominator > _LARGEST_DENOMINATOR:
            raise UnsupportedError(
                f"it takes {stretch.size} pixels to {stretch.out_size} by the scale {float(scale):.9g}, which does not "
                "repeat from tile to tile. If that follows from the array's size, pad the array to a rounder one."
            )
        is_symmetric_nearest = how.mode == "nearest" and how.coordinates == "half_pixel_symmetric"
        if is_symmetric_nearest and stretch.size * scale != stretch.out_size:
            raise UnsupportedError("with half_pixel_symmetric, rounding errors pick the nearest pixel at this size.")
        maps[axis] = ResizeMap(how, scale)
    return Effect(maps)


def _reshape(operator: shapes.Reshaping, use: Use) -> Effect:
    """An axis is kept if the axes before it hold as many elements as they did. So a pixel shuffle is local."""
    old = use.x.shape
    new = use.out.shape
    places: dict[int, int] = {}
    maps: dict[int, AxisMap] = {}
    for axis in sorted(use.axes):
        later = range(max(places.values(), default=-1) + 1, len(new))
        starts = [place for place in later if math.prod(new[:place]) == math.prod(old[:axis])]
        place = next((place for place in starts if new[place] == old[axis]), starts[-1] if starts else None)
        if place is None or (new[place] % old[axis] and old[axis] % new[place]):
            raise UnsupportedError(f"it is global: from {old} to {new}, it merges an axis of the image with another.")
        places[axis] = place
        factor = max(new[place] // old[axis], old[axis] // new[place])
        maps[axis] = TransposedWindowMap(factor, factor) if new[place] > old[axis] else WindowMap(factor, factor)
    return Effect(maps, places)


def _expand(operator: views.Expand, use: Use) -> Effect:
    added = use.out.rank - use.x.rank
    _refuse_along([axis for axis in use.axes if use.out.shape[axis + added] != use.x.shape[axis]], use)
    return Effect(places={axis: axis + added for axis in use.axes})


def _gather(operator: indexing.Gather, use: Use) -> Effect:
    along = axis_of(operator.axis, use.x.rank)
    added = use.out.rank - use.x.rank
    _refuse_along([along], use)
    return Effect(places={axis: axis + added if axis > along else axis for axis in use.axes})


def _normalisation(operator: normalisation.Normalisation, use: Use) -> Effect:
    view, axes = operator.view(use.x.shape)
    # A view that splits the channels is that of a group norm, which spans all that follows the batch.
    _refuse_along(axes if view == use.x.shape else range(1, use.x.rank), use)
    _refuse_per_pixel_parameters([operator.aligned(spec.shape, use.x.shape) for spec in use.inputs[1:] if spec], use)
    return Effect()


def _matmul(operator: MatMul, use: Use) -> Effect:
    if operator.transpose_a or use.inputs[1].rank != 2:
        raise UnsupportedError("only a product of each pixel's channels with one matrix is local.")
    _refuse_per_pixel_parameters([spec.shape for spec in use.inputs[2:] if spec], use)
    return _along([use.x.rank - 1], use)


def _narrow_matmul(operator: NarrowMatMul, use: Use) -> Effect:
    _refuse_per_pixel_parameters([spec.shape for spec in use.inputs[4:] if spec], use)
    return _along([use.x.rank - 1], use)


def _integer_product(operator: IntegerProduct, use: Use) -> Effect:
    floats = [Spec(FLOAT32, spec.shape) for spec in use.inputs[:2]]
    return effect_of(operator.twin, use._replace(inputs=floats))


_RULES: dict[type, Callable[[Any, Use], Effect]] = {
    Elementwise: _elementwise,
    casts.CastLike: lambda operator, use: Effect(),
    convolution.Convolving: _convolution,
    pooling.Pooling: lambda operator, use: _sliding(WindowMap, operator.window(use.x.shape)),
    Resizing: _resize,
    arrangement.Blocks: _blocks,
    arrangement.Pad: _pad,
    indexing.Concat: _concat,
    indexing.Gather: _gather,
    shapes.Reshaping: _reshape,
    views.Expand: _expand,
    views.Slice: _slice,
    views.Split: lambda operator, use: _along([axis_of(operator.axis, use.x.rank)], use),
    views.StaticTranspose: lambda operator, use: Effect(places=dict(enumerate(inverse(operator.axes(use.x.rank))))),
    normalisation.Normalisation: _normalisation,
    normalisation.LRN: lambda operator, use: _along([1], use),
    reduction.Reduction: lambda operator, use: _along(operator.reduced(use.x.shape, use.optional(1)), use),
    reduction.ArgMax: lambda operator, use: _along([axis_of(operator.axis, use.x.rank)], use),
    reduction.CumSum: lambda operator, use: _along([axis_of(integers(use.inputs[1], "axis")[0], use.x.rank)], use),
    RowWise: lambda operator, use: _along(operator.inner(use.x.rank), use),
    MatMul: _matmul,
    NarrowMatMul: _narrow_matmul,
    IntegerProduct: _integer_product,
    reduction.ValueRange: lambda operator, use: _along(range(use.x.rank), use),
}
