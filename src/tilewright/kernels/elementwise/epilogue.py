"""What happens to a sum before it leaves its register: bias, residual, activation, requantising, and the store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, Builder, Index, Value, View
from tilewright.kernels.elementwise.formula import IDENTITY, Formula, result_type
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import lanes_left


class EpilogueOperand(NamedTuple):
    """An operand's type, and the axes along which it changes. A bias changes by channel, and a residual by both."""

    dtype: np.dtype
    by_row: bool
    by_channel: bool
    rank: int = 2
    """Above 2 only in attention, whose operands have batch axes before their rows."""


class EpilogueOptions(NamedTuple):
    """A formula whose first input is the sum, and whose others are operands."""

    formula: Formula = IDENTITY
    operands: tuple[EpilogueOperand, ...] = ()

    def result_type(self, sums_type: np.dtype) -> np.dtype:
        return result_type(self.formula, (sums_type, *(operand.dtype for operand in self.operands)))


class TileRow(NamedTuple):
    """One row of a tile: its number in the output, and its sums for neighbouring channels."""

    row: Index
    sums: Sequence[Value]
    exists: Value | None = None
    """False if the row lies past the output's edge. None if the tile never passes the edge."""


class _Place(NamedTuple):
    """Where one vector of sums finds its operands, and where its result goes."""

    operands: list[View]
    destination: View
    used_lanes: Value | None


class Output:
    """A kernel's result as rows (pixels) by channels, with its epilogue's operands.

    A kernel declares it as a record. `Epilogue.bind` gives the fields: `values`, `operand0`, `operand1` and so on.
    """

    def __init__(self, k: Builder, sums_type: np.dtype, epilogue: EpilogueOptions, in_scratch: bool = False) -> None:
        declare = k.scratch if in_scratch else k.tensor
        self.values = declare("values", epilogue.result_type(sums_type), 2)
        self._operands = [
            (k.tensor(f"operand{number}", operand.dtype, 2, contiguous=operand.by_channel), operand)
            for number, operand in enumerate(epilogue.operands)
        ]
        self._k = k
        self._formula = epilogue.formula
        self._destination = self.values
        self._in_scratch = in_scratch
        dtypes = {sums_type, self.values.dtype, *(operand.dtype for operand in epilogue.operands)}
        self._joined = k.target.epilogue_vectors if dtypes == {FLOAT32} else 1
        """How many vectors go through the formula together."""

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
        self.write_tile([TileRow(row, [sums])], channel, count)

    def write_tile(self, rows: Sequence[TileRow], channel: Index, count: Value | None = None) -> None:
        """Finish a tile, and store `count` channels of each row, from `channel` on.

        An activation is a long chain of instructions, each of which waits for the last. A few vectors go through it
        together, which keeps the core busy. A row past the edge is stored on the stack, which needs no branch.
        """
        lanes = rows[0].sums[0].lanes
        has_dump = any(row.exists is not None for row in rows)
        dump = self._k.local(self.values.dtype, len(rows[0].sums) * lanes) if has_dump else None
        waiting: list[tuple[Value, _Place]] = []
        for row in rows:
            for each in zip(row.sums, self._places(row, channel, count, dump)):
                waiting.append(each)
                if len(waiting) == self._joined and lanes > 1:
                    self._finish(waiting)
                    waiting = []
        for each in waiting:
            self._finish([each])

    def _places(self, row: TileRow, channel: Index, count: Value | None, dump: View | None) -> list[_Place]:
        destination = self._destination[row.row].shifted(channel)
        operand_row = row.row
        if row.exists is not None and dump is not None:
            destination = destination.where(row.exists, dump)
            operand_row = self._k.select(row.exists, row.row, 0)
        lines = [view[operand_row if operand.by_row else 0] for view, operand in self._operands]
        places = []
        lanes = row.sums[0].lanes
        for skipped in range(0, len(row.sums) * lanes, lanes):
            operands = [
                line.shifted(channel).shifted(skipped) if operand.by_channel else line
                for line, (_, operand) in zip(lines, self._operands)
            ]
            places.append(_Place(operands, destination.shifted(skipped), lanes_left(count, skipped)))
        return places

    def _finish(self, vectors: list[tuple[Value, _Place]]) -> None:
        """Evaluate the formula once, on all the vectors end to end."""
        lanes = vectors[0][0].lanes
        inputs = [_end_to_end([sums for sums, _ in vectors])]
        for number, (_, operand) in enumerate(self._operands):
            lines = [(place.operands[number], place.used_lanes) for _, place in vectors]
            if operand.by_channel:
                inputs.append(_end_to_end([line.vector(0, count=count, lanes=lanes) for line, count in lines]))
            else:
                inputs.append(_end_to_end([line.broadcast(0, lanes=lanes) for line, _ in lines]))
        results = self._formula.evaluate(VectorMath(self._k), inputs)
        for number, (_, place) in enumerate(vectors):
            own_lanes = list(range(number * lanes, (number + 1) * lanes))
            result = results if len(vectors) == 1 else results.shuffle(own_lanes)
            place.destination.store(0, value=result, count=place.used_lanes)

    def prefetch(self, row: Index, channel: Index, channels: int) -> None:
        """Start to fetch the lines that `write` will need, so that they arrive while the sums are made."""
        residuals = [view for view, operand in self._operands if operand.by_row and operand.by_channel]
        # A result usually takes the place of its residual, so the same lines serve both. A scratch is in the cache.
        for view in residuals or ([] if self._in_scratch else [self._destination]):
            for skip in range(0, channels, self._k.target.line_bytes // view.dtype.itemsize):
                view.shifted(row, channel).prefetch(0, skip, level=1)


def _end_to_end(vectors: list[Value]) -> Value:
    """The vectors joined into one. Their number must be a power of two."""
    while len(vectors) > 1:
        order = list(range(2 * vectors[0].lanes))
        vectors = [first.shuffle(order, second) for first, second in zip(vectors[::2], vectors[1::2])]
    return vectors[0]
