"""The calls of one unit for a whole class of sizes. It holds no address, so it can be stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.jit import Kernel
from tilewright.runtime.step import Step
from tilewright.sizes.program import SizeProgram


class Place(NamedTuple):
    """An array among a template's words. Its base, offset in bytes, shape and strides start at `position`."""

    dtype: np.dtype
    rank: int
    position: int


class Segment(NamedTuple):
    """Calls that run as one job of the thread pool."""

    start: int
    stop: int


class HostPart(NamedTuple):
    """NumPy code between two segments. `function(*arrays)` writes its results into the last of its arguments."""

    function: Callable[..., object]
    arrays: tuple[Place, ...]
    step: Step


@dataclass(frozen=True, eq=False)
class Template:
    """The words hold every kernel's arguments. A tensor among them is a base and an offset from that base."""

    words: np.ndarray
    """A word that depends on a size is 0 here. One that points into a constant counts from its first element."""
    sizes: SizeProgram
    open_words: np.ndarray
    """A row (position, slot of `sizes`) for each word that depends on a size."""
    constants: tuple[np.ndarray, ...]
    constant_words: np.ndarray
    """A row (position, number of a constant) for each word that points into a constant."""
    kernels: tuple[Kernel, ...]
    calls: np.ndarray
    """A row (number of a kernel, position) for each call. The words there are its tasks, and then its arguments."""
    call_flushes: np.ndarray
    """For each call, 1 if it flushes subnormal numbers to zero, and else 0."""
    parts: tuple[Segment | HostPart, ...]
    fills: tuple[HostPart, ...]
    """The parts that fill a plan's tables, before its first run."""
    outputs: tuple[Place, ...]
    steps: tuple[Step, ...]
    call_steps: tuple[Step, ...]
    threads: int
    checked: bool
