"""Cuts the work on a long row into several calls, because Ctrl-C is seen only between tasks."""

from typing import Any, NamedTuple

import numpy as np

from tilewright.jit import Kernel
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import minimum, typical

# A task stays under about a tenth of a second, even on the data that is slowest for it.
_MOST_TASK_CYCLES = 300_000_000
# Each call costs time in planning, though on ordinary data most of them find no work left.
_MOST_CALLS = 512


class LongRows(NamedTuple):
    """The calls of a kernel that takes a `Piece`. Each call takes the next steps of all the rows."""

    planner: Planner
    rows: int
    steps: int
    """The most steps that one row takes."""
    step_cycles: float
    """The time of one step on the slowest data."""

    @property
    def row_cycles(self) -> int:
        return max(1, int(typical(self.steps) * self.step_cycles))

    @property
    def calls(self) -> int:
        return min(ceil_div(self.row_cycles, _MOST_TASK_CYCLES), _MOST_CALLS)

    @property
    def is_cut(self) -> bool:
        return self.calls > 1

    def state(self, shape: Shape, dtype: np.dtype) -> Array:
        """The memory that `Piece.state` declares. `shape` is the shape of one row's state."""
        if self.is_cut:
            return self.planner.empty((self.rows, *shape), dtype)
        return self.planner.scratch((1, *shape), dtype)

    def call(self, kernel: Kernel, each: int, **arguments: Any) -> None:
        """Add all the calls of `kernel`. `each` is how many rows a task should take on ordinary data."""
        each = minimum(each, max(1, _MOST_TASK_CYCLES // self.row_cycles))
        steps_each = ceil_div(self.steps, self.calls)
        for number in range(self.calls):
            piece = {"number": number, "steps_each": steps_each}
            self.planner.call(kernel, ceil_div(self.rows, each), piece=piece, each=each, **arguments)
