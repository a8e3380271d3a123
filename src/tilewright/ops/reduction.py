"""Reductions over axes."""

from typing import ClassVar

from tilewright.lowering.reduce import reduce
from tilewright.ops.attributes import Ints
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.rules import FLOATS, axes_of, common_type, image_order, integers
from tilewright.runtime.array import Array, Shape


class Reduction(Operator):
    """The axes are an attribute or a second input."""

    axes: Ints = ()
    keep_dims: bool = False
    all_if_empty: bool = False
    """Whether an empty list of axes means all of them, and not none."""

    function: ClassVar[str] = "add"
    mean: ClassVar[bool] = False
    kinds: ClassVar[str] = FLOATS
    value_inputs = (1,)

    def reduced(self, shape: Shape, axes: Spec | None) -> Shape:
        chosen = axes_of(self.axes if axes is None else integers(axes, "axes"), len(shape))
        return tuple(range(len(shape))) if self.all_if_empty and not chosen else chosen

    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        reduced = self.reduced(x.shape, axes)
        sizes = [
            1 if axis in reduced else size for axis, size in enumerate(x.shape) if self.keep_dims or axis not in reduced
        ]
        return Spec(common_type(self.kinds, x), tuple(sizes))

    def lower(self, site: Site, x: Array, axes: Array | None = None) -> Array:
        reduced = self.reduced(x.shape, None if axes is None else Spec.of(axes.numpy()))
        return reduce(site.planner, x, reduced, self.function, mean=self.mean).view(site.specs[0].shape)


class ReduceMean(Reduction, kind="ReduceMean"):
    mean = True


class GlobalAvgPool(ReduceMean, kind="GlobalAvgPool"):
    keep_dims: bool = True

    def reduced(self, shape: Shape, axes: Spec | None) -> Shape:
        return image_order("NCX", shape)[1:-1]
