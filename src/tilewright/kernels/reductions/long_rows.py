"""Lets a kernel leave a row part of the way through, and take it up again in its next call."""

from collections.abc import Callable

import numpy as np

from tilewright.jit import Builder, Index, Value, View


class Piece:
    """A record: which of each row's steps this call takes. Unless the rows are cut, that is all of them."""

    def __init__(self, k: Builder, is_cut: bool) -> None:
        self._k = k
        self._is_cut = is_cut
        number = k.size("number")
        self.steps = k.size("steps_each")
        self.is_first = number.equals(0)
        self._start = number * self.steps

    def share(self, before: Index, count: Index) -> tuple[Value, Value]:
        """The start and stop of this call's part of `count` steps, which follow `before` others."""
        start = self._start - before
        return self._k.maximum(start, 0), self._k.minimum(start + self.steps, count)

    def state(self, name: str, dtype: np.dtype, rank: int) -> Callable[[Value], View]:
        """Declare memory that holds a row's state from its first step to its last. Call the result with a row."""
        if self._is_cut:
            by_row = self._k.tensor(name, dtype, rank + 1)
            return lambda row: by_row[row]
        reused = self._k.scratch(name, dtype, rank + 1)
        return lambda row: reused[0]
