"""What every convolution algorithm offers to the selector."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.elementwise.formula import IDENTITY, result_type
from tilewright.routines.elementwise import apply, copy, order_like, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner

NO_PROLOGUE = Epilogue()


class Cost(NamedTuple):
    """The estimated cost of one run of an algorithm, on one thread."""

    target: Target
    arithmetic_cycles: float
    weight_bytes: int
    data_bytes: int
    """What moves through the last cache: the input, the output, and weights that are read again."""
    scratch_bytes: int = 0

    @property
    def cycles(self) -> float:
        """The total time: the longer of arithmetic and memory, and the part of the shorter that is not hidden."""
        timings = self.target.timings
        # Weights that the last cache could hold seldom stay there inside a network, so they are charged half.
        from_memory = self.weight_bytes / (1 if self.weight_bytes > timings.cached_weight_bytes else 2)
        memory = from_memory / timings.memory_bytes_per_cycle + self.data_bytes / timings.last_cache_bytes_per_cycle
        return max(self.arithmetic_cycles, memory) + 0.25 * min(self.arithmetic_cycles, memory)


class Operands(NamedTuple):
    """A convolution's arrays. `x` and `out` are [batch, *space, channel], with contiguous channels.

    Only an algorithm that `takes_raw_input` is given an `x` of another layout, or a `prologue`.
    """

    x: Array
    weights: Array
    """[group, *taps, channel, out channel], in any layout."""
    out: Array
    epilogue: Epilogue
    first_row: int
    row_steps: Shape
    """The pixel (n, *position) is the one of `out` numbered `first_row + dot((n, *position), row_steps)`."""
    zero_point: Array | None = None
    """The zero point of a quantised `x`."""
    bias: Array | None = None
    """The bias, which `epilogue` already adds. A transform reads it only to judge the size of its outputs."""
    prologue: Epilogue = NO_PROLOGUE
    """What turns `x` into the problem's input, such as a quantiser. Each of its operands is one number."""

    def with_plain_input(self, planner: Planner) -> "Operands":
        """The operands with the prologue applied to `x`, and with its channels contiguous."""
        x = self.x
        formula, numbers = self.prologue
        if formula != IDENTITY:
            dtype = result_type(formula, tuple(each.dtype for each in (x, *numbers)))
            x = planner.empty(x.shape, dtype, order_like(x, x.shape))
            apply(planner, formula, [self.x, *(number.view(()) for number in numbers)], x)
        return self._replace(x=with_rows(planner, x), prologue=NO_PROLOGUE)

    def bind(self, planner: Planner) -> tuple[EpilogueOptions, dict[str, Any]]:
        """The epilogue, and a kernel's records `out` and `out_rows`."""
        epilogue_options, arguments = self.epilogue.bind(planner, self.out, self.x)
        return epilogue_options, {"out_rows": {"first": self.first_row, "steps": self.row_steps}, **arguments}

    def padding_pixel(self, planner: Planner, channels: int) -> Array:
        """What a kernel reads in place of a pixel outside the input: zeros, or the zero point in every channel."""
        zero_point = self.zero_point
        if zero_point is None:
            return Array.of(np.zeros(channels, self.x.dtype))
        return planner.prepare(zero_point, channels, (channels,), lambda planner, out: copy(planner, zero_point, out))


class NotApplicable(Exception):
    """An algorithm cannot run a problem. The message says why."""


class Algorithm(ABC):
    """One way to compute one problem on one target. The constructor raises `NotApplicable` if there is none.

    The selector asks for the cost at typical sizes. The algorithm that it lowers is made again for the real sizes.
    """

    transforms: ClassVar[bool] = False
    """Whether the algorithm mixes neighbouring windows, which spreads NaN and the rounding errors of large values."""
    skips_zeros: ClassVar[bool] = False
    """Whether the algorithm leaves out zero weights, so that 0 x NaN gives 0."""
    interleaves: ClassVar[bool] = True
    """Whether the algorithm follows `Operands.row_steps`, and so can write one phase of a transposed convolution."""
    takes_integers: ClassVar[bool] = False
    """Whether the algorithm is offered quantised problems, and number formats beside the plain one."""
    takes_raw_input: ClassVar[bool] = False
    """Whether the algorithm reads `x` in any layout, and applies `Operands.prologue` to it."""
    is_accurate = True
    """Whether the rounding error on this problem stays within what `auto` promises."""

    def __init__(self, problem: Problem, target: Target) -> None:
        if not self.takes_integers and (problem.quantisation or not problem.number_format.is_plain):
            raise NotApplicable("it multiplies only floats")
        self.problem = problem
        self.target = target

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def lower(self, planner: Planner, operands: Operands) -> None: ...

    def cycles(self) -> float:
        """The estimated time of one run, by which the selector ranks the algorithms."""
        return self.cost().cycles + self.preparing_cycles()

    def preparing_cycles(self) -> float:
        """The time to pack, and perhaps transform, weights that are not constant, which every run pays."""
        if self.problem.has_constant_weights:
            return 0
        transformed_bytes = self.cost().weight_bytes if self.transforms else 0
        return (self.problem.weight_bytes + transformed_bytes) * self.target.timings.packing_cycles_per_byte

    def blocked_cost(self, arithmetic_cycles: float, weight_bytes: int, blocks: int, scratch_bytes: int) -> Cost:
        """The cost when each of several blocks of pixels passes over all the weights."""
        again = (blocks - 1) * weight_bytes if weight_bytes > self.problem.groups * self.target.l2_bytes // 2 else 0
        data_bytes = self.problem.data_bytes + max(again, 0)
        return Cost(self.target, arithmetic_cycles, weight_bytes, data_bytes, scratch_bytes)
