"""Ops that give the same elements another shape. They are views wherever the layout allows."""

import math
from typing import ClassVar

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.jit import INT64
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import axes_of, axis_of, integers, scalar
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import copy
from tilewright.runtime.array import Array
from tilewright.sizes.size import typical


class Reshaping(Operator):
    """An op whose whole meaning is its shape rule. Any input after the first says what the shape is."""

    value_inputs: ClassVar[tuple[int, ...]] = (1,)

    def lower(self, site: Site, x: Array, *_: Array | None) -> Array:
        shape = site.specs[0].shape
        view = x.reshaped(shape)
        if view is not None:
            return view
        order = nearest_order(x, shape)
        out = site.joined(order)
        if out.reshaped(x.shape) is None:
            out = site.output(order)
        copy(site.planner, x, out.view(x.shape))
        return out

    def evaluate(self, x: np.ndarray, *others: np.ndarray | None) -> np.ndarray:
        return x.reshape(self.infer(Spec.of(x), *(None if other is None else Spec.of(other) for other in others)).shape)


class Identity(Reshaping, kind="Identity"):
    def infer(self, x: Spec) -> Spec:
        return x


class Reorder(Identity, kind="Reorder", public=True):
    """oneDNN's change of layout. Here it does nothing, because an op that needs another layout makes the copy."""


class Dropout(Reshaping, kind="Dropout"):
    """The identity, for a dropout whose `training` flag a caller may feed. It refuses a flag that is set."""

    def infer(self, x: Spec, training: Spec) -> Spec:
        refuse_training(bool(scalar(training, "training_mode")))
        return x


def refuse_training(is_training: np.ndarray | bool) -> None:
    if np.any(is_training):
        raise UnsupportedError("training mode is not supported. Export the model in eval mode.")


class Reshape(Reshaping, kind="Reshape"):
    special_zero: bool
    """Whether a size of 0 stands for the input's size on that axis."""

    size_inputs = (1,)

    def infer(self, x: Spec, shape: Spec) -> Spec:
        return _with_shape(x, integers(shape, "the shape"), self.special_zero)


class StaticReshape(Reshaping, kind="StaticReshape", public=True):
    shape: Ints
    special_zero: bool

    def infer(self, x: Spec) -> Spec:
        return _with_shape(x, self.shape, self.special_zero)


class Flatten(Reshaping, kind="Flatten"):
    axis: int = 1

    def infer(self, x: Spec) -> Spec:
        if abs(self.axis) > x.rank:
            raise InvalidArgumentError(f"axis {self.axis} is out of range for a tensor of rank {x.rank}.")
        return Spec(x.dtype, (math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis :])))


class Squeeze(Reshaping, kind="Squeeze"):
    def infer(self, x: Spec, axes: Spec | None = None) -> Spec:
        # As in ONNX Runtime, an empty list stands for one that is left out, and an axis may be named twice.
        named = () if axes is None else integers(axes, "axes")
        if not named:
            return Spec(x.dtype, tuple(size for size in x.shape if size != 1))
        dropped = tuple(sorted({axis_of(axis, x.rank) for axis in named}))
        if any(x.shape[axis] != 1 for axis in dropped):
            raise InvalidArgumentError(f"the axes {dropped} of shape {x.shape} do not all have size 1.")
        return Spec(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


class Unsqueeze(Reshaping, kind="Unsqueeze"):
    def infer(self, x: Spec, axes: Spec) -> Spec:
        added = integers(axes, "axes")
        sizes = list(x.shape)
        for axis in sorted(axes_of(added, x.rank + len(added))):
            sizes.insert(axis, 1)
        return Spec(x.dtype, tuple(sizes))


class ShapeOf(Operator, kind="Shape"):
    start: int = 0
    end: int | None = None

    def infer(self, x: Spec) -> Spec:
        sizes = x.shape[self.start : self.end]
        return Spec.of_sizes(sizes, (len(sizes),), INT64)


class SizeOf(Operator, kind="Size"):
    def infer(self, x: Spec) -> Spec:
        return Spec.of_sizes([math.prod(x.shape)], (), INT64)


def _with_shape(x: Spec, asked: Ints, special_zero: bool) -> Spec:
    """`x` in the shape asked for, in which -1 stands for whatever is left."""
    copied = {axis for axis, size in enumerate(asked) if special_zero and size == 0}
    if asked.count(-1) <= 1 and all(size >= -1 for size in asked) and max(copied, default=-1) < x.rank:
        sizes = [x.shape[axis] if axis in copied else size for axis, size in enumerate(asked)]
        if -1 in asked:
            # An axis that is copied cancels out. That settles the free size even when the batch is empty.
            have, want = (
                math.prod(n for axis, n in enumerate(dims) if axis not in copied) for dims in (x.shape, sizes)
            )
            sizes[asked.index(-1)] = have // -want if want else -1
        if -1 not in sizes and math.prod(sizes) == math.prod(x.shape):
            return Spec(x.dtype, tuple(sizes))
    raise InvalidArgumentError(f"a tensor of shape {x.shape} cannot take the shape {asked}.")


def nearest_order(x: Array, shape: Ints) -> Ints:
    """The order of `shape` that is most like the layout of `x`, among those that can be viewed in the shape of `x`.

    The two shapes fall into runs of axes with equal products. A run must be row-major, but runs may lie in any order.
    The run with the smallest stride stays innermost, as the channels of a channel shuffle do. The others keep their
    order, so that the next op can take them as rows.
    """
    runs: list[tuple[float, list[int]]] = []
    old = iter(zip(x.shape, x.strides))
    have = 1
    want = 1
    for axis, size in enumerate(shape):
        if have == want:
            runs.append((math.inf, []))
        finest, axes = runs[-1]
        want *= size
        while have < want:
            old_size, stride = next(old)
            have *= old_size
            finest = min(finest, abs(typical(stride))) if old_size > 1 and stride else finest
        runs[-1] = (finest, [*axes, axis])
    inner = min(reversed(runs), key=lambda run: run[0])[1] if runs else []
    return (*(axis for axis in range(len(shape)) if axis not in inner), *inner)
