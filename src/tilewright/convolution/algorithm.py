"""What every convolution algorithm offers to the selector."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilewright.convolution.geometry import Problem
from tilewright.jit import Target
from tilewright.kernels.epilogue import Epilogue
from tilewright.routines.tail import Tail
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner

# One core streams about 20 GB/s from memory, at about 3 GHz.
MEMORY_BYTES_PER_CYCLE = 6
# Weights up to this size stay in the last cache when a layer runs alone, but seldom inside a network. They are charged
# half the time, which lies between the two.
_CACHED_WEIGHT_BYTES = 20 << 20
# The maps between layers, and weights that are read again, mostly come from the last cache.
CACHE_BYTES_PER_CYCLE = 20


class Cost(NamedTuple):
    """An estimate for one thread."""

    arithmetic_cycles: float
    weight_bytes: int
    data_bytes: int
    """What moves through the last cache: the input, the output, and weights that are read again."""
    scratch_bytes: int = 0

    @property
    def cycles(self) -> float:
        """Prefetching hides most of the shorter of arithmetic and memory behind the longer."""
        from_memory = self.weight_bytes / (1 if self.weight_bytes > _CACHED_WEIGHT_BYTES else 2)
        memory = from_memory / MEMORY_BYTES_PER_CYCLE + self.data_bytes / CACHE_BYTES_PER_CYCLE
        return max(self.arithmetic_cycles, memory) + 0.25 * min(self.arithmetic_cycles, memory)


class Operands(NamedTuple):
    """A convolution's arrays. `x` and `out` are [batch, *space, channel], with contiguous channels."""

    x: Array
    weights: Array
    """[group, *taps, channel, out channel], in any layout."""
    out: Array
    tail: Tail
    first_row: int
    row_steps: Shape
    """The pixel (n, *position) is the one of `out` numbered `first_row + dot((n, *position), row_steps)`."""

    def bind(self, planner: Planner) -> tuple[Epilogue, dict[str, Any]]:
        """The epilogue, and the arguments that a kernel's `Output` and `RowMap` declare."""
        epilogue, arguments = self.tail.bind(planner, self.out, self.x)
        return epilogue, {"first_row": self.first_row, "row_steps": self.row_steps, **arguments}


class NotApplicable(Exception):
    """An algorithm cannot run a problem. The message says why."""


class Algorithm(ABC):
    """One way to compute one problem on one target. The constructor raises `NotApplicable` if there is none."""

    transforms: ClassVar[bool] = False
    """Whether it mixes neighbouring windows, which spreads NaN and the rounding errors of large values."""
    skips_zeros: ClassVar[bool] = False
    """Whether it leaves out zero weights, so that 0 x NaN gives 0."""
    interleaves: ClassVar[bool] = True
    """Whether it writes through `Operands.row_steps`. If not, it only gets problems that fill their output."""
    is_accurate = True
    """Whether its error on this problem stays within what `auto` promises."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def lower(self, planner: Planner, operands: Operands) -> None: ...

    def blocked_cost(self, arithmetic_cycles: float, weight_bytes: int, blocks: int, scratch_bytes: int) -> Cost:
        """The cost when each of several blocks of pixels passes over all the weights."""
        again = (blocks - 1) * weight_bytes if weight_bytes > self.problem.groups * self.target.l2_bytes // 2 else 0
        return Cost(arithmetic_cycles, weight_bytes, self.problem.data_bytes + max(again, 0), scratch_bytes)

    def zeros(self, length: int) -> Array:
        """What a kernel reads in place of padding."""
        return Array.of(np.zeros(length, self.problem.dtype))
