"""Ops that pick or join parts of tensors."""

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.lowering.elementwise import copy, order_like
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.rules import ANY, INTEGERS, axis_of, common_type
from tilewright.runtime.array import Array


class Concat(Operator, kind="Concat", public=True):
    """Where it can, the plan has each input written straight into its part of the result."""

    axis: int

    def infer(self, first: Spec, *others: Spec) -> Spec:
        axis, shape = axis_of(self.axis, first.rank), list(first.shape)
        for x in others:
            if x.rank != first.rank or any(a != b for place, (a, b) in enumerate(zip(shape, x.shape)) if place != axis):
                raise InvalidArgumentError(
                    f"the shapes {first.shape} and {x.shape} differ on an axis other than {axis}."
                )
            shape[axis] += x.shape[axis]
        return Spec(common_type(ANY, first, *others), tuple(shape))

    def lower(self, site: Site, *inputs: Array) -> Array:
        out = site.joined(order_like(max(inputs, key=lambda x: (not x.is_constant, x.size)), site.specs[0].shape))
        axis, start = axis_of(self.axis, out.rank), 0
        for x in inputs:
            copy(site.planner, x, out.sliced(axis, start, start + x.shape[axis]))
            start += x.shape[axis]
        return out

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, self.axis)


class Gather(Operator, kind="Gather"):
    axis: int = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        axis = axis_of(self.axis, x.rank)
        common_type(INTEGERS, indices)
        return Spec(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        size = x.shape[self.axis]
        stray = indices[(indices < -size) | (indices >= size)]
        if stray.size:
            raise InvalidArgumentError(f"the index {stray[0]} is out of range for axis {self.axis} of shape {x.shape}.")
        return np.take(x, indices, self.axis)
