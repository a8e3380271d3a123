"""Ops that generate a range, a triangle, a diagonal, one-hot rows or noise. They are folded, or are host steps."""

import math
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import FLOATS, INTEGERS, NUMBERS, axis_of, common_type, integers, scalar
from tilewright.ops.operator import Operator, Spec
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open, maximum


class Range(Operator, kind="Range"):
    value_inputs = (0, 1, 2)
    size_inputs = (0, 1)

    def infer(self, start: Spec, limit: Spec, delta: Spec) -> Spec:
        dtype = common_type(NUMBERS, start, limit, delta)
        first = scalar(start, "start")
        stop = scalar(limit, "limit")
        step = scalar(delta, "delta")
        is_integer = dtype.kind != "f" or (is_open(first, stop) and all(n % 1 == 0 for n in (first, stop, step)))
        if step == 0 or not (is_integer or math.isfinite((stop - first) / step)):
            raise InvalidArgumentError(f"the range from {first} to {stop} in steps of {step} has no end.")
        if not is_integer:
            return Spec(dtype, (max(math.ceil((stop - first) / step), 0),))
        bounds: list[Any] = [int(n) if isinstance(n, float) else n for n in (first, stop, step)]
        return Spec(dtype, (maximum(ceil_div(bounds[1] - bounds[0], bounds[2]), 0),))

    def evaluate(self, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
        dtype, (count,), _ = self.infer(Spec.of(start), Spec.of(limit), Spec.of(delta))
        steps = np.arange(count, dtype=np.float64) if dtype.kind == "f" else np.arange(count).astype(dtype)
        return (start.reshape(()) + steps * delta.reshape(())).astype(dtype)


class Trilu(Operator, kind="Trilu"):
    upper: bool = True

    def infer(self, x: Spec, diagonal: Spec | None = None) -> Spec:
        if x.rank < 2:
            raise InvalidArgumentError(f"the input has shape {x.shape}, but needs at least two axes.")
        if diagonal is not None and (diagonal.dtype.kind not in INTEGERS or math.prod(diagonal.shape) != 1):
            raise InvalidArgumentError(f"k must be one integer, but is {diagonal.dtype} of shape {diagonal.shape}.")
        return Spec(x.dtype, x.shape)

    def evaluate(self, x: np.ndarray, diagonal: np.ndarray | None = None) -> np.ndarray:
        rows, columns = x.shape[-2:]
        offset = 0 if diagonal is None else min(max(diagonal.item(), -rows), columns)
        return np.triu(x, offset) if self.upper else np.tril(x, offset)


class EyeLike(Operator, kind="EyeLike"):
    """Ones on the diagonal that starts in `column`. The result has the given shape, and the type of `like`."""

    column: int = 0

    value_inputs = (0,)
    size_inputs = (0,)

    def infer(self, shape: Spec, like: Spec) -> Spec:
        sizes = integers(shape, "the shape")
        if len(sizes) != 2:
            raise InvalidArgumentError(f"the input has shape {sizes}, but must be a matrix.")
        return Spec(like.dtype, sizes)

    def evaluate(self, shape: np.ndarray, like: np.ndarray) -> np.ndarray:
        rows, columns = shape.tolist()
        return np.eye(rows, columns, min(max(self.column, -rows), columns), like.dtype)


class OneHot(Operator, kind="OneHot"):
    """One-hot rows. An index out of range marks nothing, and a negative index counts from the end if `wraps`."""

    axis: int = -1
    wraps: bool = True

    value_inputs = (1,)

    def infer(self, indices: Spec, depth: Spec, values: Spec) -> Spec:
        common_type(NUMBERS, indices)
        axis = axis_of(self.axis, indices.rank + 1)
        classes = scalar(depth, "depth")
        if not 1 <= classes < math.inf or values.shape != (2,):
            raise InvalidArgumentError(
                f"it needs a positive depth and two values, but has depth {classes} and values of shape {values.shape}."
            )
        return Spec(values.dtype, (*indices.shape[:axis], int(classes), *indices.shape[axis:]))

    def evaluate(self, indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> np.ndarray:
        classes = int(depth.item())
        marked = indices.astype(np.int64)
        if self.wraps and indices.dtype.kind != "u":
            marked = np.where(marked < 0, marked + classes, marked)
        return np.moveaxis(np.where(marked[..., None] == np.arange(classes), values[1], values[0]), -1, self.axis)


class Random(Operator, kind="Random"):
    """Draws `offset + scale * d`, with d standard normal, or uniform from 0 to 1. An input sets the shape and type.

    With a seed, every model that is loaded gives the same sequence of draws.
    """

    distribution: Literal["normal", "uniform"]
    offset: float = 0.0
    scale: float = 1.0
    shape: Ints = ()
    dtype: np.dtype | None = None
    seed: float | None = None

    is_random = True
    _generator: ClassVar["np.random.Generator"]

    def __post_init__(self) -> None:
        seed = None if self.seed is None else int(np.float64(self.seed).view(np.uint64))
        object.__setattr__(self, "_generator", np.random.default_rng(seed))

    def infer(self, like: Spec | None = None) -> Spec:
        if min(self.shape, default=0) < 0:
            raise InvalidArgumentError(f"the shape {self.shape} has a negative size.")
        dtype, shape, _ = like or Spec(np.dtype(np.float32), self.shape)
        result = Spec(dtype if self.dtype is None else self.dtype, shape)
        common_type(FLOATS, result)
        return result

    def evaluate(self, like: np.ndarray | None = None) -> np.ndarray:
        dtype, shape, _ = self.infer(None if like is None else Spec.of(like))
        draw = self._generator.standard_normal if self.distribution == "normal" else self._generator.random
        return np.asarray(draw(shape, dtype) * self.scale + self.offset)
