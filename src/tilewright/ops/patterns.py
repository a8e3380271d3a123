"""Ops that generate a range, a triangle, a diagonal, one-hot rows or noise. Noise with a seed is a host step."""

import math
from typing import Any, ClassVar, Literal

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.kernels.elementwise.arange import arange
from tilewright.kernels.elementwise.formula import Formula, FormulaBuilder
from tilewright.kernels.elementwise.noise import advance_generator, noise
from tilewright.kernels.elementwise.triangle import triangle
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import FLOATS, INTEGERS, NUMBERS, axis_of, common_type, integers, scalar
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, as_rows
from tilewright.routines.reduce import converted
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import is_open, maximum, typical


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

    def lower(self, site: Site, start: Array, limit: Array, delta: Array) -> Array:
        return _fill_range(site.planner, start.view(()), delta.view(()), site.output())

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

    def lower(self, site: Site, x: Array, diagonal: Array | None = None) -> Array:
        planner = site.planner
        out = site.output()
        shape = (math.prod(x.shape[:-2]), *x.shape[-2:])
        rows = math.prod(shape[:2])
        each = planner.share(rows, 8 + 2 * typical(shape[2]) / planner.target.lanes(x.dtype))
        planner.call(
            planner.kernel(triangle, x.dtype, self.upper),
            ceil_div(rows, each),
            x=as_rows(planner, x, shape),
            out=out.view(shape),
            diagonal=_constant(0) if diagonal is None else converted(planner, diagonal.view(()), INT64),
            each=each,
        )
        return out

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

    def lower(self, site: Site, shape: Array, like: Array) -> Array:
        out = site.output()
        rows, columns = out.shape
        column = _positions(site.planner, columns)
        row = _positions(site.planner, rows).view((rows, 1))
        is_on_diagonal = Formula.of("subtract", 2).then(Formula.of("equal", 2))
        formula = is_on_diagonal.then(Formula.of("cast", 1, out.dtype))
        apply(site.planner, formula, [column, row, _constant(self.column)], out)
        return out

    def evaluate(self, shape: np.ndarray, like: np.ndarray) -> np.ndarray:
        rows, columns = shape.tolist()
        return np.eye(rows, columns, min(max(self.column, -rows), columns), like.dtype)


class OneHot(Operator, kind="OneHot"):
    """One-hot rows. An index out of range marks nothing, and a negative index counts from the end if `wraps`."""

    axis: int = -1
    wraps: bool = True

    value_inputs = size_inputs = (1,)

    def infer(self, indices: Spec, depth: Spec, values: Spec) -> Spec:
        common_type(NUMBERS, indices)
        axis = axis_of(self.axis, indices.rank + 1)
        classes = scalar(depth, "depth")
        is_finite = is_open(classes) or math.isfinite(classes)
        if not is_finite or classes < 1 or values.shape != (2,):
            raise InvalidArgumentError(
                f"it needs a positive depth and two values, but has depth {classes} and values of shape {values.shape}."
            )
        count = int(classes) if isinstance(classes, float) else classes
        return Spec(values.dtype, (*indices.shape[:axis], count, *indices.shape[axis:]))

    def lower(self, site: Site, indices: Array, depth: Array, values: Array) -> Array:
        planner = site.planner
        out = site.output()
        axis = axis_of(self.axis, out.rank)
        classes = out.shape[axis]
        wrap = classes if self.wraps and indices.dtype.kind != "u" else 0
        inputs = [
            indices.view((*indices.shape[:axis], 1, *indices.shape[axis:])),
            _positions(planner, classes).view((classes, *(1,) * (indices.rank - axis))),
            planner.numbers([wrap], ()),
            values.sliced(0, 1, 2).view(()),
            values.sliced(0, 0, 1).view(()),
        ]
        apply(planner, _one_hot_formula(), inputs, out)
        return out

    def evaluate(self, indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> np.ndarray:
        classes = int(depth.item())
        marked = indices.astype(np.int64)
        if self.wraps and indices.dtype.kind != "u":
            marked = np.where(marked < 0, marked + classes, marked)
        return np.moveaxis(np.where(marked[..., None] == np.arange(classes), values[1], values[0]), -1, self.axis)


class Drawing(Operator):
    """Draws `offset + scale * d`, with d standard normal, or uniform from 0 to 1. An input sets the shape and type."""

    distribution: Literal["normal", "uniform"]
    offset: float = 0.0
    scale: float = 1.0
    shape: Ints = ()
    dtype: np.dtype | None = None

    is_random = True

    def infer(self, like: Spec | None = None) -> Spec:
        if min(self.shape, default=0) < 0:
            raise InvalidArgumentError(f"the shape {self.shape} has a negative size.")
        dtype, shape, _ = like or Spec(np.dtype(np.float32), self.shape)
        result = Spec(dtype if self.dtype is None else self.dtype, shape)
        common_type(FLOATS, result)
        return result


class Random(Drawing, kind="Random"):
    """Draws from the workspace's generator."""

    def lower(self, site: Site, like: Array | None = None) -> Array:
        planner = site.planner
        out = site.output()
        generator = planner.generator()
        each = planner.share(out.size, 10)
        planner.call(
            planner.kernel(noise, out.dtype, self.distribution),
            ceil_div(out.size, each),
            generator=generator,
            out=out.view((out.size,)),
            offset=_constant(self.offset, out.dtype),
            scale=_constant(self.scale, out.dtype),
            each=each,
        )
        planner.call(planner.kernel(advance_generator), 1, generator=generator, draws=out.size)
        return out


class SeededRandom(Drawing, kind="SeededRandom"):
    """Has a generator of its own, so that every model that is loaded gives the same sequence of draws."""

    seed: float

    _generator: ClassVar["np.random.Generator"]

    def __post_init__(self) -> None:
        object.__setattr__(self, "_generator", np.random.default_rng(int(np.float64(self.seed).view(np.uint64))))

    def evaluate(self, like: np.ndarray | None = None) -> np.ndarray:
        dtype, shape, _ = self.infer(None if like is None else Spec.of(like))
        draw = self._generator.standard_normal if self.distribution == "normal" else self._generator.random
        return np.asarray(draw(shape, dtype) * self.scale + self.offset)


def _fill_range(planner: Planner, start: Array, step: Array, out: Array) -> Array:
    each = planner.share(out.size, 2)
    planner.call(
        planner.kernel(arange, out.dtype), ceil_div(out.size, each), out=out, start=start, step=step, each=each
    )
    return out


def _constant(number: float, dtype: np.dtype = INT64) -> Array:
    return Array.of(np.array(number, dtype))


def _positions(planner: Planner, size: int) -> Array:
    """The vector 0, 1, 2, ..."""
    return _fill_range(planner, _constant(0), _constant(1), planner.empty((size,), INT64))


def _one_hot_formula() -> Formula:
    """`on` where the index names the class, as itself or as `wrap` less, and elsewhere `off`."""
    builder = FormulaBuilder(5)
    index, label, wrap, on, off = range(builder.arity)
    index = builder.apply(Formula.of("cast", 1, INT64), [index])
    from_front = builder.apply(Formula.of("equal", 2), [label, index])
    from_end = builder.apply(Formula.of("subtract", 2).then(Formula.of("equal", 2)), [label, wrap, index])
    builder.apply(Formula.of("or", 2).then(Formula.of("where", 3)), [from_front, from_end, on, off])
    return builder.formula()
