"""Ops that only change a tensor's strides and where it starts, and so need no kernel."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import axes_of, axis_of, broadcast, integers, permuted
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.runtime.array import Array, Shape
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import maximum, minimum

# Exporters write these for an end that is left out, and ONNX Runtime reads them so in either direction.
_UNBOUNDED_ENDS = (2**31 - 1, 2**63 - 1)


class StaticTranspose(Operator, kind="StaticTranspose", public=True):
    order: Ints
    """Axis i of the result is axis order[i] of the input. An empty order reverses the axes."""

    def axes(self, rank: int) -> Shape:
        if self.order and len(self.order) != rank:
            raise InvalidArgumentError(f"the order {self.order} must name each of the input's {rank} axes.")
        return axes_of(self.order or reversed(range(rank)), rank)

    def infer(self, x: Spec) -> Spec:
        return Spec(x.dtype, permuted(x.shape, self.axes(x.rank)))

    def lower(self, site: Site, x: Array) -> Array:
        return x.transposed(self.axes(x.rank))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes(x.ndim))


class Slice(Operator, kind="Slice"):
    value_inputs = (1, 2, 3, 4)
    size_inputs = (1, 2)

    def infer(self, x: Spec, starts: Spec, ends: Spec, axes: Spec | None = None, steps: Spec | None = None) -> Spec:
        lists = {"starts": starts, "ends": ends, "axes": axes, "steps": steps}
        lengths = {name: len(integers(spec, name)) for name, spec in lists.items() if spec is not None}
        if len(set(lengths.values())) > 1:
            raise InvalidArgumentError(f"its lists must be equally long, but their lengths are {lengths}.")
        spans = spans_of(x.shape, *(spec and spec.value for spec in lists.values()))
        return Spec(x.dtype, tuple(spans[axis].length if axis in spans else size for axis, size in enumerate(x.shape)))

    def lower(self, site: Site, x: Array, *lists: Array | None) -> Array:
        for axis, span in spans_of(x.shape, *(array and Spec.of_array(array).value for array in lists)).items():
            x = x.sliced(axis, span.start, span.stop, span.step)
        return x

    def evaluate(self, x: np.ndarray, *lists: np.ndarray | None) -> np.ndarray:
        index = [slice(None)] * x.ndim
        for axis, span in spans_of(x.shape, *lists).items():
            index[axis] = slice(span.start, None if span.stop < 0 else span.stop, span.step)
        return x[tuple(index)]


class Span(NamedTuple):
    """A `range` whose ends may be open sizes."""

    start: int
    stop: int
    step: int = 1

    @property
    def length(self) -> int:
        return maximum(ceil_div(self.stop - self.start, self.step), 0)


def spans_of(shape: Shape, *lists: np.ndarray | None) -> dict[int, Span]:
    """The positions kept on each sliced axis, from the lists of starts, ends, axes and steps."""
    numbers: list[list[int]] = [[] if x is None else x.reshape(-1).tolist() for x in (*lists, None, None)]
    starts, ends, axes, steps = numbers[:4]
    spans = {}
    for axis, start, end, step in zip(
        axes_of(axes or range(len(starts)), len(shape)), starts, ends, steps or [1] * len(starts)
    ):
        if step == 0:
            raise InvalidArgumentError(f"the step on axis {axis} is 0.")
        if step < 0 and end in _UNBOUNDED_ENDS:
            end = -shape[axis] - 1
        size = shape[axis]
        lowest = -1 if step < 0 else 0
        start, end = (place + size if place < 0 else place for place in (start, end))
        span = Span(minimum(maximum(start, 0), size + lowest), minimum(maximum(end, lowest), size + lowest), step)
        if span.length == 0:
            span = Span(0, 0)
        elif step != 1 and span.length == 1:
            # A step that is never taken may be too large for a stride.
            span = Span(span.start, span.start + 1)
        spans[axis] = span
    return spans


class Crop(Operator, kind="Crop"):
    """A rectangle of each image. Unlike a Slice, it must lie inside."""

    border: Ints
    """The pixels to drop on the left, top, right and bottom."""
    size: Ints = ()
    """The result's height and width. If they are given, the right and bottom borders follow from them."""

    def infer(self, x: Spec) -> Spec:
        if len(self.border) != 4 or len(self.size) not in (0, 2) or min(self.border + self.size) < 0:
            raise InvalidArgumentError(f"border is {self.border} and scale {self.size}, not four sizes and two.")
        if x.rank != 4:
            raise InvalidArgumentError(f"its input has shape {x.shape}, but must have 4 axes.")
        left, top, right, bottom = self.border
        height, width = x.shape[2:]
        rows, columns = self.size or (height - top - bottom, width - left - right)
        if not (0 <= rows <= height - top and 0 <= columns <= width - left):
            raise InvalidArgumentError(f"border {self.border} and scale {self.size} do not fit the shape {x.shape}.")
        return Spec(x.dtype, (*x.shape[:2], rows, columns))

    def lower(self, site: Site, x: Array) -> Array:
        left, top = self.border[:2]
        rows, columns = site.specs[0].shape[2:]
        return x.sliced(2, top, top + rows).sliced(3, left, left + columns)


class Split(Operator, kind="Split"):
    """Cuts an axis into parts. Without a list of sizes they are equal, but the last may be smaller if `uneven`."""

    axis: int = 0
    parts: int
    uneven: bool = False

    value_inputs = size_inputs = (1,)

    def output_count(self) -> int:
        return self.parts

    def infer(self, x: Spec, sizes: Spec | None = None) -> list[Spec]:
        axis = axis_of(self.axis, x.rank)
        total = x.shape[axis]
        lengths = integers(sizes, "split") if sizes else ()
        if not lengths:
            each = ceil_div(total, self.parts)
            lengths = (*(each,) * (self.parts - 1), total - each * (self.parts - 1) if self.uneven else each)
        if len(lengths) != self.parts or any(length < 0 for length in lengths) or sum(lengths) != total:
            raise InvalidArgumentError(
                f"axis {axis} of shape {x.shape} cannot be split into {self.parts} parts of sizes {lengths}."
            )
        return [Spec(x.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :])) for length in lengths]

    def lower(self, site: Site, x: Array, sizes: Array | None = None) -> list[Array]:
        axis = axis_of(self.axis, x.rank)
        edges = [0, *accumulate(part.shape[axis] for part in site.specs)]
        return [x.sliced(axis, start, stop) for start, stop in zip(edges, edges[1:])]

    def evaluate(self, x: np.ndarray, sizes: np.ndarray | None = None) -> list[np.ndarray]:
        parts = self.infer(Spec.of(x), None if sizes is None else Spec.of(sizes))
        return np.split(x, list(accumulate(part.shape[self.axis] for part in parts[:-1])), self.axis)


class Expand(Operator, kind="Expand"):
    value_inputs = size_inputs = (1,)

    def infer(self, x: Spec, shape: Spec) -> Spec:
        sizes = integers(shape, "the shape")
        if any(size < 0 for size in sizes):
            raise InvalidArgumentError(f"the shape {sizes} has a negative size.")
        return Spec(x.dtype, broadcast(x.shape, sizes))

    def lower(self, site: Site, x: Array, shape: Array) -> Array:
        return x.broadcast(site.specs[0].shape)

    def evaluate(self, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, broadcast(x.shape, tuple(shape.reshape(-1).tolist())))
