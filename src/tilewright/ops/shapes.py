"""Ops that give the same elements another shape. They are views wherever the layout allows."""

import math
from typing import ClassVar

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.lowering.elementwise import reshaped
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.rules import axes_of, integers
from tilewright.runtime.array import Array


class Reshaping(Operator):
    """An op whose whole meaning is its shape rule. Any input after the first says what the shape is."""

    value_inputs: ClassVar[tuple[int, ...]] = (1,)

    def lower(self, site: Site, x: Array, *_: Array | None) -> Array:
        return reshaped(site.planner, x, site.specs[0].shape)

    def evaluate(self, x: np.ndarray, *others: np.ndarray | None) -> np.ndarray:
        return x.reshape(self.infer(Spec.of(x), *(None if other is None else Spec.of(other) for other in others)).shape)


class Identity(Reshaping, kind="Identity"):
    def infer(self, x: Spec) -> Spec:
        return x


class Reshape(Reshaping, kind="Reshape"):
    special_zero: bool
    """Whether a size of 0 stands for the input's size on that axis."""

    def infer(self, x: Spec, shape: Spec) -> Spec:
        asked = integers(shape, "the shape")
        refusal = InvalidArgumentError(f"a tensor of shape {x.shape} cannot take the shape {asked}.")
        if asked.count(-1) > 1 or min(asked, default=0) < -1 or (self.special_zero and 0 in asked[x.rank :]):
            raise refusal
        sizes = [x.shape[axis] if self.special_zero and size == 0 else size for axis, size in enumerate(asked)]
        if -1 in asked:
            # An axis that is copied cancels out. That settles the free size even when the batch is empty.
            copied = {axis for axis, size in enumerate(asked) if self.special_zero and size == 0}
            have, want = (
                math.prod(n for axis, n in enumerate(dims) if axis not in copied) for dims in (x.shape, sizes)
            )
            if want == 0:
                raise refusal
            sizes[asked.index(-1)] = have // -want
        if math.prod(sizes) != math.prod(x.shape):
            raise refusal
        return Spec(x.dtype, tuple(sizes))


class Flatten(Reshaping, kind="Flatten"):
    axis: int = 1

    def infer(self, x: Spec) -> Spec:
        if abs(self.axis) > x.rank:
            raise InvalidArgumentError(f"axis {self.axis} is out of range for a tensor of rank {x.rank}.")
        return Spec(x.dtype, (math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis :])))


class Squeeze(Reshaping, kind="Squeeze"):
    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        if axes is None:
            return Spec(x.dtype, tuple(size for size in x.shape if size != 1))
        dropped = axes_of(integers(axes, "axes"), x.rank)
        if any(x.shape[axis] != 1 for axis in dropped):
            raise InvalidArgumentError(f"the axes {dropped} of shape {x.shape} do not all have size 1.")
        return Spec(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


class Unsqueeze(Reshaping, kind="Unsqueeze"):
    def infer(self, x: Spec, axes: Spec) -> Spec:
        added, sizes = integers(axes, "axes"), list(x.shape)
        for axis in sorted(axes_of(added, x.rank + len(added))):
            sizes.insert(axis, 1)
        return Spec(x.dtype, tuple(sizes))


class ShapeOf(Operator, kind="Shape"):
    start: int = 0
    end: int | None = None

    def infer(self, x: Spec) -> Spec:
        return Spec.of(np.array(x.shape[self.start : self.end], np.int64))
