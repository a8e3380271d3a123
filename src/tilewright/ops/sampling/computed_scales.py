"""A Resize whose scales are data, in two ops: one computes the sizes, and the other is planned for their class."""

import math
from collections.abc import Sequence

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.kernels.sampling.positions import BAD_SCALE, KEPT_SIZE, scaled_sizes
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import axes_of, integers
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.sampling.positions import Stretch
from tilewright.ops.sampling.resize import Resize, Stretches
from tilewright.routines.elementwise import reshaped
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner


class ScaledSizes(Operator):
    """The size that each of the `axes` has after it is scaled, or else `KEPT_SIZE` or `BAD_SCALE`."""

    axes: Ints | None

    def infer(self, x: Spec, scales: Spec) -> Spec:
        axes = _listed(self.axes, x.rank)
        if math.prod(scales.shape) != len(axes):
            raise InvalidArgumentError(
                f"scales has shape {scales.shape}, but needs one number for each of the axes {axes}."
            )
        return Spec(INT64, (len(axes),))

    def lower(self, site: Site, x: Array, scales: Array) -> Array:
        planner = site.planner
        out = site.output()
        sizes = [x.shape[axis] for axis in _listed(self.axes, x.rank)]
        kernel = planner.kernel(scaled_sizes, scales.dtype, len(sizes))
        planner.call(kernel, 1, scales=reshaped(planner, scales, out.shape), sizes=sizes, out=out)
        return out


class ResizeByData(Resize):
    """A Resize whose inputs after the first are the result of ScaledSizes, and the scales. It does not crop."""

    value_inputs = size_inputs = (1,)

    def stretches(self, shape: Shape, *lists: Spec | None) -> Stretches:
        """A scale that only the run knows is NaN here."""
        sizes, scales, *_ = (*lists, None)
        assert sizes is not None
        stretches = {}
        for number, (axis, size) in enumerate(zip(_listed(self.axes, len(shape)), integers(sizes, "sizes"))):
            if size == BAD_SCALE:
                raise InvalidArgumentError(
                    f"the scale of axis {axis} must be positive, and give a size that a tensor can have."
                )
            if size != KEPT_SIZE:
                scale = math.nan if scales is None or scales.value is None else float(scales.value.flat[number])
                stretches[axis] = Stretch(shape[axis], size, scale)
        return stretches

    def scale_in_data(self, planner: Planner, x: Array, axis: int, lists: Sequence[Array | None]) -> Array:
        assert lists[1] is not None
        axes = _listed(self.axes, x.rank)
        number = axes.index(axis)
        return reshaped(planner, lists[1], (len(axes),)).sliced(0, number, number + 1).view(())


def _listed(axes: Ints | None, rank: int) -> Shape:
    return axes_of(axes or range(rank), rank)
