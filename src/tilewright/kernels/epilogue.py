"""What happens to a sum before it leaves its register: bias, residual, activation, requantising, and the store."""

from typing import NamedTuple

import numpy as np

from tilewright.jit import Builder, Index, Value
from tilewright.kernels.formula import IDENTITY, Formula, result_type
from tilewright.kernels.vector_math import VectorMath


class EpilogueOperand(NamedTuple):
    """An operand's type, and the axes along which it changes. A bias changes by channel, and a residual by both."""

    dtype: np.dtype
    by_row: bool
    by_channel: bool


class Epilogue(NamedTuple):
    """A formula whose first input is the sum, and whose others are operands."""

    formula: Formula = IDENTITY
    operands: tuple[EpilogueOperand, ...] = ()

    def result_type(self, sums_type: np.dtype) -> np.dtype:
        return result_type(self.formula, (sums_type, *(operand.dtype for operand in self.operands)))


class Output:
    """A kernel's result as rows (pixels) by channels, with its epilogue's operands.

    It is a record, whose fields are `values`, `operand0`, `operand1` and so on. `Tail.bind` gives them.
    """

    def __init__(self, k: Builder, sums_type: np.dtype, epilogue: Epilogue, in_scratch: bool = False) -> None:
        declare = k.scratch if in_scratch else k.tensor
        self.values = declare("values", epilogue.result_type(sums_type), 2)
        self._operands = [
            (k.tensor(f"operand{number}", operand.dtype, 2, contiguous=operand.by_channel), operand)
            for number, operand in enumerate(epilogue.operands)
        ]
        self._k, self._formula, self._destination = k, epilogue.formula, self.values

    @property
    def channels(self) -> Index:
        return self.values.shape[1]

    def redirect(self, row: Value, to: Index) -> None:
        """From now on, store `row` in row `to` of the values, and its successors after it.

        A scratch holds only a few rows of a map, while the operands are read by the row's number in the whole map.
        """
        self._destination = self.values.shifted(to - row)

    def write(self, row: Index, channel: Index, sums: Value, count: Value | None = None) -> None:
        """Finish one vector of sums, and store its first `count` lanes in `row`."""
        inputs = [sums]
        for view, operand in self._operands:
            line = view[row if operand.by_row else 0]
            if operand.by_channel:
                inputs.append(line.vector(channel, count=count, lanes=sums.lanes))
            else:
                inputs.append(line.broadcast(0, lanes=sums.lanes))
        value = self._formula.evaluate(VectorMath(self._k), inputs)
        self._destination.store(row, channel, value=value, count=count)

    def prefetch(self, row: Index, channel: Index, channels: int) -> None:
        """Start to fetch the lines that `write` will need, so that they arrive while the sums are made."""
        residuals = [view for view, operand in self._operands if operand.by_row and operand.by_channel]
        # A result usually takes the place of its residual, so the same lines serve both.
        for view in residuals or [self._destination]:
            for skip in range(0, channels, self._k.target.line_bytes // view.dtype.itemsize):
                view.prefetch(row, channel + skip, level=1)
