"""Matrix products, with NumPy's rules for batches and vectors, and the determinant."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from tilewright.convolution.algorithm import Operands
from tilewright.convolution.describing import IntegerParameters, described
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.choice import note_zeros
from tilewright.convolution.tuning import choose
from tilewright.errors import InvalidArgumentError
from tilewright.ops.checks import FLOATS, NUMBERS, broadcast, common_type
from tilewright.ops.convolution import Parameters
from tilewright.ops.operator import Operator, Site, Spec, internal
from tilewright.routines.elementwise import as_rows, reshaped
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.few_rows import are_few, multiply_few_rows, suits_few_rows, swapped
from tilewright.routines.formats.narrow import HalfWeights
from tilewright.routines.matmul import multiply
from tilewright.routines.weight_facts import is_known
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner

# So many rows fill the lanes of the widest tile, once they are its columns.
_LEAST_TRANSPOSED_ROWS = 64


class MatMul(Operator, kind="MatMul", public=True):
    transpose_a: bool = False
    transpose_b: bool = False
    accumulation_mode: Literal["strict", "relaxed", "any", "f32", "f16", "s32"] = "strict"
    """The least precision that the caller accepts for sums. It is ignored: sums always get the highest."""
    input_zeros: float | None = internal(None)
    """As in `Problem`."""

    takes_epilogue = True

    def infer(self, a: Spec, b: Spec, bias: Spec | None = None) -> Spec:
        dtype = common_type(NUMBERS, a, b, bias)
        if not a.shape or not b.shape:
            raise InvalidArgumentError(f"its inputs have shapes {a.shape} and {b.shape}, but neither may be a scalar.")
        left = _swapped(a.shape, self.transpose_a)
        right = _swapped(b.shape, self.transpose_b)
        depth = right[-2] if b.rank > 1 else right[0]
        if left[-1] != depth:
            raise InvalidArgumentError(f"{left} times {right}: the inner sizes {left[-1]} and {depth} differ.")
        shape = (*broadcast(left[:-2], right[:-2]), *left[-2:-1], *(right[-1:] if b.rank > 1 else ()))
        if bias is not None and broadcast(shape, bias.shape) != shape:
            raise InvalidArgumentError(
                f"the bias has shape {bias.shape}, which does not broadcast to the result {shape}."
            )
        return Spec(dtype, shape)

    def terms(self, a: Spec | Array, b: Spec | Array) -> int:
        """The products in one sum."""
        return _swapped(a.shape, self.transpose_a)[-1]

    def lower(self, site: Site, a: Array, b: Array, bias: Array | None = None) -> Array:
        return self.lower_with(site, a, Parameters(b, bias))

    def lower_with(self, site: Site, a: Array, parameters: Parameters) -> Array:
        b, bias, integers = parameters
        planner = site.planner
        if integers is None and self._has_weights_on_the_left(a, b):
            return self._lower_transposed(site, a, b, bias)
        result = site.output(gaps=b.rank > 1)
        a = a.transposed(_swapped(tuple(range(a.rank)), self.transpose_a)) if a.rank > 1 else a.view((1, *a.shape))
        out = result
        epilogue = site.epilogue.after_adding(bias)
        if b.rank == 1:
            b = b.view((*b.shape, 1))
            out = out.view((*out.shape, 1))
            epilogue = Epilogue(epilogue.formula, tuple(x.view((*x.shape, 1)) for x in epilogue.operands))
        else:
            b = b.transposed(_swapped(tuple(range(b.rank)), self.transpose_b))

        planner.step.algorithm = "gemm"
        planner.step.flops = 2 * out.size * a.shape[-1]
        if math.prod(b.shape[:-2]) == 1:
            a = as_rows(planner, a, (1, math.prod(a.shape[:-1]), a.shape[-1]))
            b = b.view((1, *b.shape[-2:]))
        else:
            batch = broadcast(a.shape[:-2], b.shape[:-2])
            a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (a, b))
            if out.rank == a.rank and suits_few_rows(a, b):
                planner.step.precision = a.dtype.name
                multiply_few_rows(planner, a, b, out, epilogue)
                return result
            a = as_rows(planner, a, (math.prod(batch), *a.shape[-2:]))
            b = reshaped(planner, b, (math.prod(batch), *b.shape[-2:]))
        _multiply(planner, a, b, out, epilogue, integers, self.input_zeros)
        return result

    def _has_weights_on_the_left(self, a: Array, b: Array) -> bool:
        """Whether a constant matrix meets so few columns that most lanes would be idle."""
        if a.rank != 2 or b.rank < 2 or not is_known(a) or b.is_constant:
            return False
        rows = _swapped(a.shape, self.transpose_a)[0]
        return are_few(_swapped(b.shape, self.transpose_b)[-1]) and rows >= _LEAST_TRANSPOSED_ROWS

    def _lower_transposed(self, site: Site, a: Array, b: Array, bias: Array | None) -> Array:
        """Compute the transposed product, in which `a` is the weights."""
        planner = site.planner
        shape = site.specs[0].shape
        order = _swapped(tuple(range(len(shape))), True)
        result = site.output(order, gaps=True)
        x = b if self.transpose_b else swapped(b)
        weights = a if self.transpose_a else swapped(a)
        planner.step.algorithm = "gemm"
        planner.step.flops = 2 * result.size * x.shape[-1]
        x = as_rows(planner, x, (1, math.prod(x.shape[:-1]), x.shape[-1]))
        epilogue = site.epilogue.after_adding(bias).transposed(shape, order)
        _multiply(planner, x, weights.view((1, *weights.shape)), swapped(result), epilogue, None, input_zeros=0)
        return result


def _multiply(
    planner: Planner,
    a: Array,
    b: Array,
    out: Array,
    epilogue: Epilogue,
    integers: IntegerParameters | None,
    input_zeros: float | None,
) -> None:
    """Lower a batch of products. The selector sees each as a convolution of one tap, whose pixels are the rows."""
    batch, rows, depth = a.shape
    filters = b.view((b.shape[0], 1, *b.shape[1:]))
    if a.dtype.kind != "f" and integers is None:
        return multiply(planner, a, b, out, epilogue)
    bare = Problem(a.dtype, 1, 1, depth, b.shape[2], slide((rows,), (1,)), input_zeros=input_zeros, is_matmul=True)
    problem = described(bare, filters, planner.settings, "auto", integers)
    if problem.sparsity is not None and batch != 1:
        # `pruned` lists the weights of one matrix only.
        problem = replace(problem, sparsity=None)
    choice = choose(problem, planner.settings, "auto", planner.optimistic, b.is_constant)
    number_format = choice.algorithm.problem.number_format
    if number_format.is_plain and integers is None and not choice.algorithm.skips_zeros:
        number_format = HalfWeights.holding(planner.target, b, rows) or number_format
    planner.step.precision = number_format.name
    note_zeros(planner, choice)
    if choice.algorithm.skips_zeros:
        planner.step.algorithm = choice.name
        planner.step.reason = choice.reason
        choice.lower(planner, problem, Operands(a, filters, out, epilogue, 0, (rows, 1)))
    else:
        multiply(planner, a, b, out, epilogue, number_format, integers.zero_point if integers else None, input_zeros)


def _swapped(items: Shape, swap: bool) -> Shape:
    return (*items[:-2], items[-1], items[-2]) if swap and len(items) > 1 else items


class Det(Operator, kind="Det"):
    """The determinant of each matrix of a batch."""

    def infer(self, x: Spec) -> Spec:
        if x.rank < 2 or x.shape[-1] != x.shape[-2]:
            raise InvalidArgumentError(f"its input has shape {x.shape}, but its last two axes must be a square.")
        return Spec(common_type(FLOATS, x), x.shape[:-2])

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(np.linalg.det(x), x.dtype)
