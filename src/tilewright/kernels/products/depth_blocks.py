"""The loop that cuts a deep sum into depth blocks (K-blocking), so that one block's operands stay in the cache.

Every tile of a task takes one block before any takes the next. In between, their sums wait in a scratch.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value, Variable, View


class DepthBlocks:
    """A record: the `length` of a block, and the scratch `waiting[row, column]` for the sums of earlier blocks.

    If it `resumes`, a block goes on from the waiting sums, so the result has the bits of one unbroken sum. Otherwise
    each block is a product of its own, and the blocks' results are added up.
    """

    def __init__(self, k: Builder, dtype: np.dtype, resumes: bool = False) -> None:
        self.length = k.size("length")
        self._waiting = k.scratch("waiting", dtype, 2)
        self._k = k
        self._resumes = resumes

    @contextmanager
    def loop(self, depth: Index) -> Iterator[DepthBlock]:
        """Visit the blocks in order. The depth is in the caller's own unit: terms, taps or channels."""
        k = self._k
        with k.loop(0, depth, self.length) as start:
            stop = k.minimum(start + self.length, depth)
            yield DepthBlock(start, stop, stop >= depth, self._waiting, self._resumes)


class DepthBlock(NamedTuple):
    """One block of the depth, and the place where a tile's sums wait."""

    start: Value
    stop: Value
    is_last: Value
    waiting: View
    resumes: bool

    def at(self, row: Index, column: Index = 0) -> DepthBlock:
        """The same block, for a tile whose sums wait so many rows and columns further on."""
        return self._replace(waiting=self.waiting.shifted(row, column))

    def begin(self, sums: list[list[Variable]]) -> None:
        """Call this with a tile's sums, before the block's products are added to them."""
        if self.resumes:
            with self.start.k.when(self.start > 0):
                for total, place in self._places(sums):
                    total.value = place.vector(0)

    def totals(self, results: list[list[Value]]) -> list[list[Value]]:
        """A tile's sums over all the blocks so far, given its results at the end of this block."""
        if self.resumes:
            return results
        k = self.start.k
        sums = [[k.variable(result) for result in row] for row in results]
        with k.when(self.start > 0):
            for total, place in self._places(sums):
                total.value += place.vector(0)
        return [[total.value for total in row] for row in sums]

    def keep(self, totals: list[list[Value]]) -> None:
        """Store a tile's `totals` for the next block."""
        for i, row in enumerate(totals):
            for j, total in enumerate(row):
                self.waiting.store(i, j * total.lanes, value=total)

    def _places(self, sums: list[list[Variable]]) -> Iterator[tuple[Variable, View]]:
        lanes = self.start.k.target.lanes(self.waiting.dtype)
        for i, row in enumerate(sums):
            for j, total in enumerate(row):
                yield total, self.waiting[i].shifted(j * lanes)
