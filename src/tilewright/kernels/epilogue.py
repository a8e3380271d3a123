"""What happens to a sum before it leaves its register: bias, residual, activation, and the store."""

from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value, View
from tilewright.kernels.formula import IDENTITY, Formula
from tilewright.kernels.vector_math import VectorMath


class Varies(NamedTuple):
    """The axes along which an operand changes. A bias varies by channel, and a residual by both."""

    by_row: bool
    by_channel: bool


class Epilogue(NamedTuple):
    """A formula whose first input is the sum, and whose others are operands."""

    formula: Formula = IDENTITY
    operands: tuple[Varies, ...] = ()


class Output:
    """A kernel's result, as rows (pixels) by channels. It declares the arguments `name`, `name_0`, `name_1`, ..."""

    def __init__(self, k: Builder, dtype: np.dtype, epilogue: Epilogue, name: str = "out", scratch: bool = False):
        self.k, self.formula = k, epilogue.formula
        self.view = self._scratch = k.scratch(name, dtype, 2) if scratch else k.tensor(name, dtype, 2)
        self._operands = [
            (k.tensor(f"{name}_{number}", dtype, 2, contiguous=varies.by_channel), varies)
            for number, varies in enumerate(epilogue.operands)
        ]

    def hold(self, row: Value, at: Index) -> View:
        """From now on, store `row` in row `at` of the scratch, and its successors after it. Returns the scratch."""
        self.view = self._scratch.shifted(at - row)
        return self._scratch

    def write(self, row: Index, channel: Index, total: Value, count: Value | None = None) -> None:
        """Finish one vector of sums, and store its first `count` lanes in `row`."""
        inputs = [total]
        for view, varies in self._operands:
            line = view[row if varies.by_row else 0]
            inputs.append(line.vector(channel, count=count) if varies.by_channel else line.broadcast(0))
        value = self.formula.evaluate(VectorMath(self.k), inputs)
        self.view.store(row, channel, value=value, count=count)

    def prefetch(self, row: Index, channel: Index, channels: int) -> None:
        """Start to fetch the lines that `write` will need, so that they arrive while the sums are made."""
        views = [view for view, varies in self._operands if all(varies)] or [self.view]
        for view in views:
            for skip in range(0, channels, 64 // view.dtype.itemsize):
                view.prefetch(row, channel + skip, level=1)
