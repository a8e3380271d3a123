"""The register tile that skips zero inputs: few rows by several panels, with a step for each term that some row needs.

It adds those terms in the dense tile's order, and a product of 0 changes no sum. The exceptions all show in the sums
themselves, and leave the rest of the block to the dense tile: see `_is_in_doubt`.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from tilewright.jit import FLOAT32, INT32, UINT8, Builder, Index, Value, View
from tilewright.kernels.loops import pieces
from tilewright.kernels.products.nonzeros import MOST_SLAB_TERMS, Nonzeros
from tilewright.kernels.products.prefetch import NextInput

_BITS_OF_NEGATIVE_ZERO = -(1 << 31)
# A stride of 2 on two axes spans four elements for each one that it reads. Wider gaps are not worth fetching.
_MOST_FETCHED_FOR_A_TERM = 4


class SkippingTile(NamedTuple):
    """One row skips the most terms. Several rows share their loads of weights, and real neighbours share most zeros."""

    rows: int
    panels: int


FinishTile = Callable[[Value, list[Value], list[list[Value]]], None]
"""`finish(number, rows, sums)` takes the complete sums [row][vector] of some rows and of the panel of this number."""


class Progress:
    """What skipping has finished of a block: all before `panel`, and the first rows of a few panels from there on."""

    def __init__(self, k: Builder, panel: Index) -> None:
        self.panel = k.variable(panel)
        self._rows = k.variable(0)
        self._begun_stop = k.variable(0)

    def note_begun(self, panels: int, rows: Value) -> None:
        self._rows.value = rows
        self._begun_stop.value = self.panel.value + panels

    def finished_rows(self, panel: Value) -> Value:
        return panel.k.select(panel < self._begun_stop.value, self._rows.value, 0)


class SkippingProduct:
    """Multiplies a block by runs of `tile.panels` panels. A slab of a run stays in L1 while all the rows pass over it.

    Between two slabs, the sums wait in the scratch `waiting`.
    """

    def __init__(
        self, tile: SkippingTile, nonzeros: Nonzeros, weights: View, waiting: View, next_input: NextInput
    ) -> None:
        width = weights.shape[2]
        assert isinstance(width, int)
        self._k = weights.k
        self._tile = tile
        self._nonzeros = nonzeros
        self._weights = weights
        self._width = width
        self._waiting = waiting.restrided(waiting.shape, (tile.panels * width, 1))
        self._next_input = next_input

    def multiply(self, progress: Progress, stop: Index, finish: FinishTile) -> None:
        """Finish as many whole runs as lie before the panel `stop`, or all up to the first sum that is in doubt."""
        k = self._k
        nonzeros = self._nonzeros
        with k.subroutine():
            fetcher = _Fetcher(self._tile, nonzeros, self._weights, self._next_input, stop - progress.panel.value)
            with k.repeat() as leave_if:
                run = progress.panel.value
                leave_if(run + self._tile.panels > stop)
                with k.loop(nonzeros.slabs) as slab:
                    term = nonzeros.first_term(slab)
                    is_last = slab + 1 >= nonzeros.slabs
                    weights = [self._weights[run + place].shifted(term) for place in range(self._tile.panels)]
                    fetch = fetcher.start_slab(run, term, is_last)
                    with k.loop(0, nonzeros.rows, self._tile.rows) as first:
                        fetch()
                        rows = nonzeros.neighbours(first, self._tile.rows)
                        sums = self._multiply_tile(slab, rows, weights)
                        with k.when(~is_last):
                            self._keep(first, sums)
                        with k.when(is_last):
                            is_in_doubt = _is_in_doubt([vector for row in sums for vector in row])
                            with k.when(is_in_doubt):
                                progress.note_begun(self._tile.panels, first)
                                leave_if(is_in_doubt)
                            self._finish(run, rows, sums, finish)
                progress.panel.value = run + self._tile.panels

    def _multiply_tile(self, slab: Value, rows: list[Value], weights: list[View]) -> list[list[Value]]:
        """The rows' sums up to the end of a slab, as [row][vector]."""
        k = self._k
        nonzeros = self._nonzeros
        columns = range(0, self._tile.panels * self._width, k.target.lanes(FLOAT32))
        sums = [[k.variable(k.zeros(FLOAT32)) for _ in columns] for _ in rows]
        with k.when(slab > 0):
            for i, totals in enumerate(sums):
                for column, total in zip(columns, totals):
                    total.value = self._waiting.shifted(rows[0]).vector(i, column)

        if len(rows) > 1:
            self._prefetch_terms(slab, rows)
        lines = [nonzeros.terms(slab, row) for row in rows]
        terms_left = k.variable(nonzeros.mask(slab, rows))
        with k.repeat(is_hot=True) as leave_if:
            leave_if(terms_left.value.equals(0))
            c = k.trailing_zeros(terms_left.value)
            terms_left.value &= terms_left.value - 1
            factors = [line.broadcast(c) for line in lines]
            steps = [panel[c].in_register() for panel in weights]
            for j, column in enumerate(columns):
                weight = steps[column // self._width].vector(column % self._width)
                for totals, factor in zip(sums, factors):
                    totals[j].value = k.fma(factor, weight, totals[j].value)
        return [[total.value for total in totals] for totals in sums]

    def _prefetch_terms(self, slab: Value, rows: list[Value]) -> None:
        """Bring the next tile's terms into L1, unless rows lie end to end. A tile of one row has no loads to spare."""
        k = self._k
        nonzeros = self._nonzeros
        with k.when(nonzeros.slabs > 1):
            for row in rows:
                terms = nonzeros.terms(slab, k.minimum(row + len(rows), nonzeros.rows - 1))
                for c in range(0, MOST_SLAB_TERMS, k.target.line_bytes // FLOAT32.itemsize):
                    terms.prefetch(c, level=1)

    def _keep(self, first: Value, sums: list[list[Value]]) -> None:
        for i, totals in enumerate(sums):
            for j, total in enumerate(totals):
                self._waiting.shifted(first).store(i, j * total.lanes, value=total)

    def _finish(self, run: Value, rows: list[Value], sums: list[list[Value]], finish: FinishTile) -> None:
        vectors = len(sums[0]) // self._tile.panels
        for place in range(self._tile.panels):
            finish(run + place, rows, [row[place * vectors :][:vectors] for row in sums])


def _is_in_doubt(sums: list[Value]) -> Value:
    """Whether the dense tile might give some of these sums with other bits.

    A sum of -0, which only an underflow leaves, would have become +0 by a skipped product of +0. A sum that is not
    finite may come from a weight that is not, whose product with 0 is NaN. The first row skips nothing, so it meets
    every such weight before anything is written.
    """
    k = sums[0].k
    totals = sums
    while len(totals) > 1:
        totals = [*totals[2:], totals[0] + totals[1]]
    least_bits = reduce(k.minimum, (vector.reinterpret(INT32) for vector in sums))
    return k.any(~(totals[0] * 0).equals(0) | least_bits.equals(_BITS_OF_NEGATIVE_ZERO))


class _Fetcher:
    """Fetches a few lines before each tile: of the next block's input if there is any, and else of the next slab."""

    def __init__(
        self, tile: SkippingTile, nonzeros: Nonzeros, weights: View, next_input: NextInput, panels: Value
    ) -> None:
        k = weights.k
        tiles = pieces(nonzeros.rows, tile.rows)
        input_length = k.minimum(next_input.length, _MOST_FETCHED_FOR_A_TERM * nonzeros.rows * nonzeros.depth)
        input_bytes = input_length * next_input.start.dtype.itemsize
        slab_bytes = nonzeros.slab_terms * weights.shape[2] * FLOAT32.itemsize
        self._streams = tile.panels
        self._weights = weights
        self._slab_terms = nonzeros.slab_terms
        self._input = next_input.start.as_line(UINT8)
        self._has_input = input_bytes > 0
        self._pace = pieces(k.select(self._has_input, pieces(input_bytes, nonzeros.slabs * panels), slab_bytes), tiles)
        """The bytes of each stream that fall to one tile."""
        self._stream_bytes = self._pace * tiles
        self._input_position = k.variable(0)

    def start_slab(self, run: Value, term: Value, is_last: Value) -> Callable[[], None]:
        """The function to call before each tile of the slab that starts at this term."""
        k = run.k
        next_run = self._weights.shifted(run + self._streams)
        next_slab = next_run.where(is_last, self._weights.shifted(run, term + self._slab_terms))
        streams = []
        for place in range(self._streams):
            own_input = self._input.moved(self._input_position.value)
            streams.append(own_input.where(self._has_input, next_slab[place].as_line(UINT8)))
            self._input_position.value += self._stream_bytes
        fetched = k.variable(0)
        due = k.variable(0)

        def fetch() -> None:
            due.value += self._pace
            with k.repeat() as leave_if:
                leave_if(fetched.value >= due.value)
                for stream in streams:
                    stream.prefetch(fetched.value)
                fetched.value += k.target.line_bytes

        return fetch
