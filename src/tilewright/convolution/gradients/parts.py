"""How the sum over pixels is cut into parts, and the gradient into the blocks of tasks.

The parts depend on the shape alone, and are added in order. The blocks change no bit, so they follow the threads.
"""

import math
from typing import NamedTuple

from tilewright.convolution.problem import Problem
from tilewright.routines.reduce import reduce
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

# Enough for the threads of most machines. Where there are more, they share the parts by blocks.
_MOST_PARTS = 32
# The parts' sums stay in the last cache until they are added up.
_MOST_BYTES_OF_PARTS = 4 << 20
# With this many tasks for each thread, an uneven share costs little.
_ENOUGH_TASKS_A_THREAD = 8


def count_parts(problem: Problem, terms: int, least_terms: int) -> int:
    """Into how many parts to cut so many terms: a power of two, which threads are the most likely to share evenly."""
    most = min(typical(terms) // least_terms, _MOST_BYTES_OF_PARTS // typical(problem.weight_bytes), _MOST_PARTS)
    return 1 << (max(most, 1).bit_length() - 1)


def sum_of_parts(planner: Planner, parts: Array) -> Array:
    """The sum over the first axis."""
    count, *shape = parts.shape
    if count > 1:
        parts = reduce(planner, parts.view((count, math.prod(shape))), [0], "add")
    return parts.view(shape)


class Side(NamedTuple):
    """The rows or the columns of a gradient. A task takes a multiple of `unit` of them, and at most about `most`."""

    length: int
    unit: int
    most: int

    def each(self, pieces: int) -> int:
        return round_up(ceil_div(typical(self.length), pieces), self.unit)

    @property
    def fewest_pieces(self) -> int:
        return ceil_div(typical(self.length), self.most)


class Blocks(NamedTuple):
    """Each of `tasks` tasks takes so many filters and columns."""

    tasks: int
    filters: int
    columns: int

    def share(self) -> dict[str, int]:
        """The fields of a kernel's `GradientShare`."""
        return {"filters": self.filters, "columns": self.columns}


def split_into_blocks(planner: Planner, matrices: int, filters: Side, columns: Side, cycles: float) -> Blocks:
    """Cut so many matrices into large blocks that the threads share evenly. Each block prepares its own operands."""
    sides = (filters, columns)
    pieces = [side.fewest_pieces for side in sides]
    threads = ceil_div(planner.threads, planner.share(planner.threads, cycles / planner.threads, each_thread=1))
    while True:
        each = [side.each(count) for side, count in zip(sides, pieces)]
        tasks = matrices * ceil_div(filters.length, each[0]) * ceil_div(columns.length, each[1])
        divisible = [axis for axis, side in enumerate(sides) if each[axis] > side.unit]
        if typical(tasks) % threads == 0 or typical(tasks) >= _ENOUGH_TASKS_A_THREAD * threads or not divisible:
            return Blocks(tasks, *each)
        pieces[max(divisible, key=each.__getitem__)] += 1
