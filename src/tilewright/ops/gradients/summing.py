"""The backward kinds of the activations whose gradient has a sum in it: the softmaxes and PReLU."""

from collections.abc import Sequence

from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.ops.activations import PReLU
from tilewright.ops.checks import FLOATS, DataFormat, axis_of, common_rank, common_type
from tilewright.ops.gradients.checks import check_upstream
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, reshaped
from tilewright.routines.reduce import computed, reduce
from tilewright.runtime.array import Array
from tilewright.sizes.unknown import is_unknown

_MULTIPLY = Formula.of("multiply", 2)
_SOFTMAX_GRADIENT = Formula.of("subtract", 2).then(_MULTIPLY)
"""(dy - the sum of dy * y) * y"""
_LOG_SOFTMAX_GRADIENT = Formula.of("exp").then(_MULTIPLY).then(Formula(2, (Term("subtract", (1, 0)),)))
"""dy - exp(y) * the sum of dy, from y, the sum and dy"""
_SLOPE_TERMS = Formula.of("at_most", 1, 0).then(_MULTIPLY)
"""min(x, 0) * dy"""


class SummingGradient(Operator):
    """A gradient whose sum runs in the order of memory."""


class SoftMaxBackward(SummingGradient, kind="SoftMaxBackward", public=True):
    axis: int = 1

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        return [common_rank(ranks)] * len(ranks)

    def infer(self, dy: Spec, y: Spec) -> Spec:
        axis_of(self.axis, y.rank)
        check_upstream(dy, y)
        return Spec(common_type(FLOATS, y), y.shape)

    def lower(self, site: Site, dy: Array, y: Array) -> Array:
        planner = site.planner
        totals = reduce(planner, computed(planner, _MULTIPLY, y, dy), [axis_of(self.axis, y.rank)], "add")
        dx = site.output(y.order)
        apply(planner, _SOFTMAX_GRADIENT, [dy, totals, y], dx)
        return dx


class LogSoftmaxBackward(SoftMaxBackward, kind="LogSoftmaxBackward", public=True):
    axis: int = -1

    def lower(self, site: Site, dy: Array, y: Array) -> Array:
        totals = reduce(site.planner, dy, [axis_of(self.axis, y.rank)], "add")
        dx = site.output(y.order)
        apply(site.planner, _LOG_SOFTMAX_GRADIENT, [y, totals, dy], dx)
        return dx


class PReLUBackward(SummingGradient, kind="PReLUBackward", public=True):
    """Gives the gradients of the input and of the slope."""

    data_format: DataFormat = "NXC"

    def output_count(self) -> int:
        return 2

    def infer(self, x: Spec, slope: Spec, dy: Spec) -> list[Spec]:
        dtype = common_type(FLOATS, x, slope)
        # An unknown dim of the slope may be 1, so it must not be taken to equal the input's.
        known = Spec(dtype, tuple(1 if is_unknown(size) else size for size in slope.shape))
        check_upstream(dy, PReLU(data_format=self.data_format).infer(x, known))
        return [Spec(dtype, x.shape), Spec(dtype, slope.shape)]

    def lower(self, site: Site, x: Array, slope: Array, dy: Array) -> list[Array]:
        planner = site.planner
        _, aligned = PReLU(data_format=self.data_format).aligned(Spec(x.dtype, x.shape), Spec(x.dtype, slope.shape))
        aligned = (1,) * (x.rank - len(aligned)) + aligned
        dx = site.output(x.order)
        apply(planner, Formula.of("leaky_relu_gradient", 3), [x, dy, reshaped(planner, slope, aligned)], dx)
        if len(site.specs) == 1:
            return [dx]
        shared_axes = [axis for axis, size in enumerate(aligned) if size == 1]
        dslope = reduce(planner, computed(planner, _SLOPE_TERMS, x, dy), shared_axes, "add")
        return [dx, reshaped(planner, dslope, slope.shape)]
