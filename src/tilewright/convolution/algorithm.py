"""What every convolution algorithm offers to the selector."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from tilewright.convolution.geometry import Problem
from tilewright.jit import Target
from tilewright.lowering.tail import Tail
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner

# One core streams about 20 GB/s from memory, at about 3 GHz. A network's weights rarely fit in any cache.
MEMORY_BYTES_PER_CYCLE = 6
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
        memory = self.weight_bytes / MEMORY_BYTES_PER_CYCLE + self.data_bytes / CACHE_BYTES_PER_CYCLE
        return max(self.arithmetic_cycles, memory) + 0.25 * min(self.arithmetic_cycles, memory)


class Operands(NamedTuple):
    """A convolution's arrays. `x` and `out` are [batch, *space, channel], with contiguous channels."""

    x: Array
    weights: Array
    """[group, *taps, channel, out channel], in any layout."""
    out: Array
    tail: Tail


class NotApplicable(Exception):
    """An algorithm cannot run a problem. The message says why."""


class Algorithm(ABC):
    """One way to compute one problem on one target. The constructor raises `NotApplicable` if there is none."""

    transforms: ClassVar[bool] = False
    """Whether it mixes neighbouring windows, which spreads NaN and the rounding errors of large values."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def lower(self, planner: Planner, operands: Operands) -> None: ...

    def zeros(self, length: int) -> Array:
        """What a kernel reads in place of padding."""
        return Array.of(np.zeros(length, self.problem.dtype))
