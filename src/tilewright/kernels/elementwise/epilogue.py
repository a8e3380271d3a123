"""What happens to a sum before it leaves its register: bias, residual, activation, requantising, and the store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT8, INT32, TABLE, UINT8, Builder, Index, KernelTarget, Value, View
from tilewright.jit.value import joined, split
from tilewright.kernels.elementwise.formula import IDENTITY, Formula, result_type
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import lanes_left

_BYTES = (UINT8, INT8)
# So many vectors of float32 narrow into one vector of bytes.
_VECTORS_OF_LEVELS = 4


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
    starts_row: bool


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
        self._joined = _joined_vectors(k.target, sums_type, self.values.dtype, [x.dtype for x in epilogue.operands])
        self._stores_bytes = self.values.dtype in _BYTES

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
        together, which keeps the core busy. Four vectors of levels fill one of bytes, so they are narrowed and looked
        up as one. A row past the edge is stored on the stack, which needs no branch.
        """
        lanes = rows[0].sums[0].lanes
        has_dump = any(row.exists is not None for row in rows)
        dump = self._k.local(self.values.dtype, len(rows[0].sums) * lanes) if has_dump else None
        # A store of bytes might change any operand, for all that LLVM knows, so it would prepare them again and again.
        numbers = {
            number: view.load(0, 0)
            for number, (view, operand) in enumerate(self._operands)
            if operand.dtype == TABLE or (self._stores_bytes and not operand.by_row and not operand.by_channel)
        }
        waiting: list[tuple[Value, _Place]] = []
        for row in rows:
            for each in zip(row.sums, self._places(row, channel, count, dump)):
                waiting.append(each)
                if len(waiting) == self._joined and lanes > 1:
                    self._finish(waiting, numbers)
                    waiting = []
        if waiting and self._stores_bytes and lanes > 1:
            self._finish(waiting, numbers)
        else:
            for each in waiting:
                self._finish([each], numbers)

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
            places.append(_Place(operands, destination.shifted(skipped), lanes_left(count, skipped), skipped == 0))
        return places

    def _finish(self, vectors: list[tuple[Value, _Place]], numbers: dict[int, Value]) -> None:
        """Evaluate the formula once, on all the vectors end to end. `numbers` are the operands that are loaded."""
        lanes = vectors[0][0].lanes
        inputs = [end_to_end([sums for sums, _ in vectors])]
        for number, (_, operand) in enumerate(self._operands):
            lines = [(place.operands[number], place.used_lanes) for _, place in vectors]
            if number in numbers:
                inputs.append(numbers[number].splat(inputs[0].lanes))
            elif operand.by_channel:
                inputs.append(end_to_end([line.vector(0, count=count, lanes=lanes) for line, count in lines]))
            else:
                inputs.append(end_to_end([line.broadcast(0, lanes=lanes) for line, _ in lines]))
        self._store(self._formula.evaluate(VectorMath(self._k), inputs), [place for _, place in vectors], lanes)

    def _store(self, results: Value, places: list[_Place], lanes: int) -> None:
        """Store the first vectors of `results`. Bytes that are neighbours in a row take one store."""
        is_one_run = self._stores_bytes and not any(place.starts_row for place in places[1:])
        if results.lanes == len(places) * lanes and (len(places) == 1 or is_one_run):
            places[0].destination.store(0, value=results, count=places[0].used_lanes)
            return
        step = results.lanes // lanes // 2 if self._stores_bytes else 1
        for first, part in zip(range(0, len(places), step), split(results, step * lanes)):
            self._store(part, places[first : first + step], lanes)

    def prefetch(
        self, row: Index, channel: Index, channels: int, is_ragged: bool = False, rows: int = 1, step: Index = 1
    ) -> None:
        """Start to fetch the lines that `write` will need, so that they arrive while the sums are made.

        It covers so many `rows`, `step` apart. Ragged rows seldom start on a line, and a masked store waits even for a
        line that only its unused lanes reach.
        """
        residuals = [view for view, operand in self._operands if operand.by_row and operand.by_channel]
        # A result usually takes the place of its residual, so the same lines serve both. A scratch is in the cache.
        for view in residuals or ([] if self._in_scratch else [self._destination]):
            in_line = self._k.target.line_bytes // view.dtype.itemsize
            last = [channels - 1] if is_ragged and channels >= in_line else []
            first = view.shifted(row, channel)
            for line in first.evenly_spaced(view.strides[0] * step, rows) if rows > 1 else [first]:
                for skip in [*range(0, channels, in_line), *last]:
                    line.prefetch(0, skip, level=1, write=True)


def _joined_vectors(target: KernelTarget, source: np.dtype, result: np.dtype, operands: Sequence[np.dtype]) -> int:
    """How many vectors of the type `source` go through a formula together."""
    if source.itemsize != FLOAT32.itemsize or not {source, result, *operands} <= {FLOAT32, INT32, TABLE, *_BYTES}:
        return 1
    return _VECTORS_OF_LEVELS if result in _BYTES else target.epilogue_vectors


def end_to_end(vectors: list[Value]) -> Value:
    """The vectors joined into one. The last is repeated until their number is a power of two."""
    missing = (1 << (len(vectors) - 1).bit_length()) - len(vectors)
    return joined(vectors + vectors[-1:] * missing)
