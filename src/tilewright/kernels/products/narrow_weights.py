"""Register tiles whose weights lie in memory with 16 bits or fewer, and are widened on their way to the sums.

A panel of 16-bit floats is laid out as a plain one. A panel of *levels*, which are integers of 2, 4 or 8 bits, has rows
of 32-bit words. Each block of its depth has a row of float32 scales, perhaps a row of float32 zero points, and then its
levels. A word holds neighbouring terms of one column, from its low end. A weight is (level - zero point) * scale.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from tilewright.jit import FLOAT32, INT16, INT32, Builder, Index, RegisterTile, Value, Variable, View, halves, products
from tilewright.jit.halves import HalfType
from tilewright.jit.levels import rounder
from tilewright.jit.products import OperandTypes
from tilewright.jit.value import UINT16
from tilewright.kernels.loops import pieces, share
from tilewright.kernels.products.prefetch import Lookahead, Stream
from tilewright.kernels.products.sums import Sums

DEPTH_MULTIPLE = 16
"""The depth of a product of levels, and the size of its blocks, is a multiple of this, so that no loop is ragged."""
LARGEST_BLOCK = 256
"""So many products of an int16 and an 8-bit level just fit an int32."""

_FLOATS = OperandTypes.plain(FLOAT32)
# A product of few rows waits for main memory, whose latency this much of a stream covers.
_BYTES_AHEAD = 4096
_LARGEST_INT16 = 32767
# The reciprocal of a block's scale must be finite.
_LEAST_MAGNITUDE = 1e-33
# A rounded block of the left operand starts with its scale and its sum.
_HEADER_WORDS = 2

LoadWeights = Callable[[int, int], Value]
"""`load(step, j)` gives vector j of the float32 weights of one term among those that a turn of a loop takes."""


class NarrowPanel(Protocol):
    """Reads one packed panel."""

    panel: View
    depth: Index
    terms: int
    """The terms that one turn of the loop takes."""

    def loop(self) -> AbstractContextManager[tuple[Value, LoadWeights]]:
        """Visit the depth, giving each turn's first term and the function that loads its weights."""

    def lookahead(self, usual: Lookahead | None) -> Lookahead | None:
        """What a tile should fetch while it multiplies by a widened copy of the panel."""


class HalfPanel:
    """A panel of 16-bit floats."""

    terms = 1

    def __init__(self, panel: View, half_type: HalfType) -> None:
        self.panel = panel
        self.depth = panel.shape[0]
        self._half_type = half_type

    @contextmanager
    def loop(self) -> Iterator[tuple[Value, LoadWeights]]:
        k = self.panel.k
        lanes = k.target.lanes(FLOAT32)
        with k.loop(self.depth, is_hot=True) as term:
            row = self.panel[term]
            _prefetch_row(row)
            yield term, lambda step, j: halves.widen(row.vector(j * lanes, lanes=lanes), self._half_type)

    def lookahead(self, usual: Lookahead | None) -> Lookahead | None:
        return usual


class LevelLayout(NamedTuple):
    """The form of a panel of levels."""

    bits: int
    block_size: int
    has_zero_points: bool
    """Whether each block has its own. If not, one number serves all."""

    @property
    def word_terms(self) -> int:
        return 32 // self.bits

    @property
    def header_rows(self) -> int:
        return 2 if self.has_zero_points else 1

    @property
    def block_rows(self) -> int:
        return self.header_rows + self.block_size // self.word_terms


class LevelPanel:
    """A panel of `depth` levels in each column. `zero_point` is the one that serves if its blocks have none."""

    def __init__(self, panel: View, layout: LevelLayout, depth: Value, zero_point: Value) -> None:
        self.panel = panel
        self.layout = layout
        self.depth: Index = depth
        self.terms = layout.word_terms
        self._zero_point = zero_point
        self._lanes = panel.k.target.lanes(FLOAT32)

    @contextmanager
    def blocks(self) -> Iterator[tuple[Value, View]]:
        """Visit the blocks, giving each one's first term and its rows."""
        k = self.panel.k
        with k.loop(pieces(self.depth, self.layout.block_size)) as number:
            block = self.panel.shifted(number * self.layout.block_rows)
            for row in range(self.layout.header_rows):
                _prefetch_row(block[row])
            yield number * self.layout.block_size, block

    @contextmanager
    def rows(self, first_term: Value, block: View) -> Iterator[tuple[Value, View]]:
        """Visit a block's rows of levels, giving each one's number."""
        k = self.panel.k
        length = k.minimum(self.depth - first_term, self.layout.block_size)
        with k.loop(length // self.terms, is_hot=True) as number:
            row = block[number + self.layout.header_rows]
            _prefetch_row(row)
            yield number, row

    def scales(self, block: View, j: int) -> Value:
        return block.vector(0, j * self._lanes).reinterpret(FLOAT32)

    def zero_points(self, block: View, j: int) -> Value:
        if self.layout.has_zero_points:
            return block.vector(1, j * self._lanes).reinterpret(FLOAT32)
        return self._zero_point.splat(self._lanes)

    def levels(self, words: Value, position: int) -> Value:
        """The level at one position in each lane."""
        return (words >> position * self.layout.bits) & ((1 << self.layout.bits) - 1)

    @contextmanager
    def loop(self) -> Iterator[tuple[Value, LoadWeights]]:
        with self.blocks() as (first_term, block), self.rows(first_term, block) as (number, row):

            def load(step: int, j: int) -> Value:
                levels = self.levels(row.vector(j * self._lanes), step).astype(FLOAT32)
                return (levels - self.zero_points(block, j)) * self.scales(block, j)

            yield first_term + number * self.terms, load

    def lookahead(self, usual: Lookahead | None) -> Lookahead | None:
        """The next panel, which is so small that each tile can fetch all of it."""
        k = self.panel.k
        layout = self.layout
        following = self.panel.shifted(pieces(self.depth, layout.block_size) * layout.block_rows)
        block_bytes = k.index(self.panel.shape[1] * layout.block_rows * INT32.itemsize)
        return Lookahead(k, Stream(following, pieces(block_bytes, layout.block_size)))


def _prefetch_row(row: View) -> None:
    """Ask for as many bytes as a panel's row has, further on in the stream of panels."""
    (width,) = row.shape
    assert isinstance(width, int)
    size = row.dtype.itemsize
    for column in range(0, width, row.k.target.line_bytes // size):
        row.prefetch(column + _BYTES_AHEAD // size)


class WideningSums(Sums):
    """Widens each weight in a register, just before its products. That suits a block of one or two tiles."""

    def __init__(self, k: Builder, tile: RegisterTile, weights: NarrowPanel) -> None:
        super().__init__(k, _FLOATS, tile)
        self._weights = weights

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        with self._weights.loop() as (first, load):
            lines = [line.shifted(first) for line in left]
            for step in range(self._weights.terms):
                weights = [load(step, j) for j in range(self.tile.vectors)]
                for sums, line in zip(self.rows, lines):
                    factor = line.broadcast(step)
                    for total, weight in zip(sums, weights):
                        total.value = self.k.fma(factor, weight, total.value)


class WidePanel(NamedTuple):
    """A task's scratch for one widened panel, and the address of the packed panel that it holds."""

    scratch: View
    source: Variable


class WidenedOnceSums(Sums):
    """Widens a panel into the scratch when its first tile meets it. All tiles then run as on float32 weights."""

    def __init__(self, k: Builder, tile: RegisterTile, weights: NarrowPanel, wide: WidePanel) -> None:
        super().__init__(k, _FLOATS, tile)
        self._weights = weights
        self._wide = wide

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        weights = self._weights
        width = self.tile.vectors * self.lanes
        wide = self._wide.scratch.restrided((weights.depth, width), (width, 1))
        with self.k.when(~self._wide.source.value.equals(panel.address)):
            self._wide.source.value = panel.address
            with weights.loop() as (first, load):
                for step in range(weights.terms):
                    for j in range(self.tile.vectors):
                        wide.store(first + step, j * self.lanes, value=load(step, j))
        super().add_products(left, wide, weights.depth, weights.lookahead(ahead))


def round_blocks(k: Builder, layout: LevelLayout, source: View, count: Index, out: View) -> None:
    """Round the first `count` rows of `source` to int16, with a scale for each of the weights' blocks.

    In `out`, each block starts at the word of its first term. It has its scale, the sum of its integers, and then those
    integers, in the pairs that one shift picks from a word of levels. NaN or infinity makes the sum NaN.
    """
    half = layout.word_terms // 2
    words = range(0, DEPTH_MULTIPLE, layout.word_terms)
    paired = [word + term + side * half for word in words for term in range(half) for side in range(2)]
    depth = source.shape[1]
    with k.loop(count) as row, k.loop(0, depth, layout.block_size) as first:
        length = k.minimum(depth - first, layout.block_size)
        terms = source[row].shifted(first)
        block = out[row].shifted(first)
        largest = k.variable(k.constant(_LEAST_MAGNITUDE, FLOAT32, DEPTH_MULTIPLE))
        with k.loop(0, length, DEPTH_MULTIPLE) as term:
            largest.value = k.maximum(largest.value, k.intrinsic("fabs", terms.vector(term, lanes=DEPTH_MULTIPLE)))
        # Floats that are not negative sort as their bits do, and integers are reduced without tests for NaN.
        magnitude = k.call("llvm.vector.reduce.smax.v16i32", [largest.value.reinterpret(INT32)], INT32)
        factor = _LARGEST_INT16 / magnitude.reinterpret(FLOAT32)
        total = k.variable(k.constant(0, FLOAT32, DEPTH_MULTIPLE))
        with k.loop(0, length, DEPTH_MULTIPLE) as term:
            shifted = k.fma(terms.vector(term, lanes=DEPTH_MULTIPLE), factor, rounder(FLOAT32))
            total.value += shifted - rounder(FLOAT32)
            pairs = shifted.reinterpret(INT32).astype(INT16).shuffle(paired).reinterpret(INT32)
            block.store(_HEADER_WORDS + term // 2, value=pairs)
        block.store(0, value=(1.0 / factor).reinterpret(INT32))
        block.store(1, value=k.sum_of_lanes(total.value).reinterpret(INT32))


class RoundedSums(Sums):
    """Multiplies the levels by the int16 of `round_blocks`, two terms to a lane, and scales each block's sums."""

    def __init__(self, k: Builder, tile: RegisterTile, weights: LevelPanel) -> None:
        super().__init__(k, _FLOATS, tile)
        self._weights = weights

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        k = self.k
        weights = self._weights
        with weights.blocks() as (first_term, block):
            rounded = [line.shifted(first_term) for line in left]
            for totals, sums, line in zip(self.rows, self._block_sums(rounded, first_term, block), rounded):
                scale, left_sum = (line.broadcast(word).reinterpret(FLOAT32) for word in range(_HEADER_WORDS))
                for j, (total, integers) in enumerate(zip(totals, sums)):
                    centred = k.fma(-left_sum, weights.zero_points(block, j), integers.value.astype(FLOAT32))
                    total.value = k.fma(centred * weights.scales(block, j), scale, total.value)

    def _block_sums(self, rounded: Sequence[View], first_term: Value, block: View) -> list[list[Variable]]:
        k = self.k
        weights = self._weights
        pairs_in_word = weights.terms // 2
        sums = [[k.variable(k.zeros(INT32)) for _ in row] for row in self.rows]
        with weights.rows(first_term, block) as (number, row):
            lines = [line.shifted(_HEADER_WORDS + number * pairs_in_word) for line in rounded]
            words = [row.vector(j * self.lanes).reinterpret(UINT16) for j in range(self.tile.vectors)]
            for step in range(pairs_in_word):
                levels = [weights.levels(each, step).reinterpret(INT16) for each in words]
                for totals, line in zip(sums, lines):
                    pair = line.broadcast(step).reinterpret(INT16)
                    for total, own in zip(totals, levels):
                        total.value = products.add_products(k, total.value, pair, own)
        return sums


def pack_halves(k: Builder, half_type: HalfType) -> None:
    """out[row, :] = the 16 bits of x[row, :], whose length is whole vectors. A task takes `each` rows."""
    x = k.tensor("x", FLOAT32, 2)
    out = k.tensor("out", UINT16, 2)
    each = k.size("each")
    with k.loop(*share(k, k.task, each, x.shape[0])) as row, k.loop(0, x.shape[1], k.target.lanes(FLOAT32)) as column:
        out.store(row, column, value=halves.narrow(x.vector(row, column), half_type))
