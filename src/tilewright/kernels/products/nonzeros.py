"""Lists which terms of a block's rows are not zero, for the loop that skips the others.

The depth is cut into slabs of up to 64 terms. Each row has an entry for each slab: a mask with one bit for each term,
and the address of the first term. So the loop that reads the entries is the same for a matrix and for windows.
"""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.jit import FLOAT32, INT64, Builder, Index, Value, View
from tilewright.kernels.loops import pieces

MOST_SLAB_TERMS = 64
TERMS_AT_ONCE = 16
"""So many terms are compared together, so a slab is best a multiple of it."""
_MASK, _ADDRESS = range(2)
ENTRY_WORDS = 2


class Lines(NamedTuple):
    """A left operand whose rows each have `in_row` lines of `length` neighbouring terms. A window's are its taps."""

    in_row: Index
    length: Index
    line: Callable[[Value, Value], View]
    """`line(row, number)` gives those terms."""


class Rows(NamedTuple):
    """Some of a block's rows: `height` neighbours from `start` on, and as many again every `period` rows."""

    start: Index
    period: Index
    height: Index


class Nonzeros:
    """The entries of a block of `rows` rows, which lie in the scratch `entries[slab, row, word]`."""

    def __init__(self, entries: View, lines: Lines, rows: Value, slab_terms: Value) -> None:
        self._k = entries.k
        self._entries = entries.restrided(entries.shape, (entries.strides[0], ENTRY_WORDS, 1))
        self._lines = lines
        self._slabs_in_line = pieces(lines.length, slab_terms)
        self.rows = rows
        self.slab_terms = slab_terms
        self.slabs = _as_parameter(self._k, lines.in_row * self._slabs_in_line)
        self.depth = lines.in_row * lines.length

    def find(self, chosen: Rows) -> None:
        """Write the entries of the chosen rows."""
        k = self._k
        lines = self._lines
        first_row, period, height = (_as_parameter(k, number) for number in chosen)
        with k.subroutine(), k.loop(first_row, self.rows, period) as first:
            with k.loop(first, k.minimum(first + height, self.rows)) as row, k.loop(lines.in_row) as number:
                line = lines.line(row, number)
                with k.loop(self._slabs_in_line) as slab:
                    start = slab * self.slab_terms
                    terms = line.shifted(start)
                    entry = self._entries[number * self._slabs_in_line + slab, row]
                    entry.store(_MASK, value=self._mask_of(terms, lines.length - start))
                    entry.store(_ADDRESS, value=terms.address)

    def _mask_of(self, terms: View, left_in_line: Value) -> Value:
        """One bit for each term of a slab that is not zero. NaN has a bit. A subnormal has none if it counts as 0."""
        k = self._k

        def bits(start: Index, count: Value | None = None) -> Value:
            vector = terms.vector(start, count=count, lanes=TERMS_AT_ONCE)
            return k.mask_bits(~vector.equals(0)).astype(INT64) << start

        mask = k.variable(0)
        with k.when(left_in_line >= MOST_SLAB_TERMS):
            for start in range(0, MOST_SLAB_TERMS, TERMS_AT_ONCE):
                mask.value |= bits(start)
        with k.when(left_in_line < MOST_SLAB_TERMS), k.loop(0, left_in_line, TERMS_AT_ONCE) as first:
            mask.value |= bits(first, left_in_line - first)
        return mask.value & _low_bits(self.slab_terms)

    def keep_whole_row(self, row: Index) -> None:
        """Let no term of this row be skipped."""
        k = self._k
        with k.loop(self.slabs) as slab:
            left_in_line = self._lines.length - slab % self._slabs_in_line * self.slab_terms
            self._entries.store(slab, row, _MASK, value=_low_bits(k.minimum(left_in_line, self.slab_terms)))

    def first_term(self, slab: Value) -> Value:
        """Where a slab starts in the whole depth."""
        return slab // self._slabs_in_line * self._lines.length + slab % self._slabs_in_line * self.slab_terms

    def neighbours(self, first: Value, height: int) -> list[Value]:
        """So many rows from `first` on. Rows past the end repeat the last."""
        return [first, *(self._k.minimum(first + step, self.rows - 1) for step in range(1, height))]

    def mask(self, slab: Value, rows: list[Value]) -> Value:
        """The terms of a slab that are not zero in some of these rows."""
        mask = self._entries.load(slab, rows[0], _MASK)
        for row in rows[1:]:
            mask |= self._entries.load(slab, row, _MASK)
        return mask

    def terms(self, slab: Value, row: Value) -> View:
        """A row's terms in a slab. Checked mode has tested them in `find`."""
        return self._k.memory(self._entries.load(slab, row, _ADDRESS)).as_line(FLOAT32)

    def count_steps(self, start: Index, period: Index, height: int) -> Value:
        """The terms that are left to tiles of this height, one of which starts every `period` rows."""
        k = self._k
        steps = k.variable(0)
        with k.loop(start, self.rows, period) as first, k.loop(self.slabs) as slab:
            steps.value += k.intrinsic("ctpop", self.mask(slab, self.neighbours(first, height)))
        return steps.value


def _as_parameter(k: Builder, number: Index) -> Value:
    """A value of its own. A subroutine that uses it is the same code for all callers, whatever they put there."""
    return k.variable(number).value


def _low_bits(count: Value) -> Value:
    """An int64 whose lowest 1 to 64 bits are set."""
    return ~(count.like(-2) << (count - 1))
