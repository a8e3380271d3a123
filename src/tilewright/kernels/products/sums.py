"""The register tile: a few rows by a few vectors of sums, which stay in registers for a whole inner loop.

One step of that loop adds `types.terms` products to each lane.
"""

from collections.abc import Callable, Sequence

from tilewright.jit import INT32, Builder, Index, RegisterTile, Value, View, products
from tilewright.jit.products import OperandTypes
from tilewright.kernels.products.prefetch import Lookahead

AddProducts = Callable[[Builder, Value, Value, Value], Value]


class Sums:
    """One tile of sums. `rows[i][j]` is the variable that holds vector j of row i."""

    def __init__(
        self, k: Builder, types: OperandTypes, tile: RegisterTile, add: AddProducts = products.add_products
    ) -> None:
        self.k = k
        self.types = types
        self.tile = tile
        self._add = add
        self.lanes = k.target.lanes(types.sums)
        self.rows = [[k.variable(k.zeros(types.sums)) for _ in range(tile.vectors)] for _ in range(tile.rows)]

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        """Add left[row][c] * panel[c, :] to each row, over all c below `depth`."""
        done: Index = 0
        goes_by_lane = self.k.target.multiplies_by_lane and all(line.strides[-1:] == (1,) for line in left)
        if goes_by_lane:
            done = self._add_by_lane(left, panel, depth, ahead)
        with self.k.loop(done, depth, self.types.terms, is_hot=not goes_by_lane) as c:
            weights = [self.load_weights(panel, c, j) for j in range(self.tile.vectors)]
            if ahead is not None:
                ahead.advance()
            for sums, line in zip(self.rows, left):
                factor = self.load_left(line, c)
                for total, weight in zip(sums, weights):
                    total.value = self._add(self.k, total.value, factor, weight)

    def load_weights(self, panel: View, c: Value, j: int) -> Value:
        """Vector j of the weights of the step that starts at term c. The terms that share a lane lie side by side."""
        return panel.vector(c, j * self.lanes * self.types.terms)

    def load_left(self, line: View, c: Value) -> Value:
        """One step's terms of a row of the left operand, repeated for every lane of the sums."""
        if self.types.left == self.types.sums:
            return line.broadcast(c)
        word = line.vector(c, lanes=self.types.terms).reinterpret(INT32)
        return self._as_left_type(word.splat(self.lanes).reinterpret(line.dtype))

    def start(self) -> None:
        """Call this after `rows` has been written, before further products."""

    def finish(self) -> None:
        """Call this after the last products, before `rows` is read."""

    def values(self) -> list[list[Value]]:
        return [[total.value for total in row] for row in self.rows]

    def _add_by_lane(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None) -> Value:
        """Load one vector of each row, and take one step for each of its lanes. Returns the terms that this covers."""
        k = self.k
        terms = self.types.terms
        stride = self.lanes * terms
        covered = k.maximum(depth, 0) // stride * stride
        with k.loop(0, covered, stride, is_hot=True) as first:
            vectors = [self._as_left_type(line.vector(first)) for line in left]
            for lane in range(self.lanes):
                if ahead is not None:
                    ahead.advance()
                # One vector of weights at a time: the left operand has taken the registers of the others.
                for j in range(self.tile.vectors):
                    weight = self.load_weights(panel, first + lane * terms, j)
                    for sums, vector in zip(self.rows, vectors):
                        sums[j].value = self._add(k, sums[j].value, self._repeated(vector, lane), weight)
        return covered

    def _repeated(self, vector: Value, lane: int) -> Value:
        """One lane's terms in every lane. LLVM folds this into the multiplication."""
        return vector.reinterpret(self.types.sums).shuffle([lane] * self.lanes).reinterpret(self.types.left)

    def _as_left_type(self, vector: Value) -> Value:
        """ARM multiplies int8. Flipping the top bit of a uint8 gives the int8 that is 128 less."""
        return vector if vector.dtype == self.types.left else vector.reinterpret(self.types.left) ^ -128


class LongSums(Sums):
    """Sums that `part` makes `length` terms at a time, because a large total would lose the low bits of each term."""

    def __init__(self, part: Sums, length: int) -> None:
        super().__init__(part.k, part.types, part.tile)
        self._part = part
        self._terms_in_part = self.k.variable(0)
        self._length = length

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        k = self.k
        with k.loop(0, depth, self._length) as first:
            terms = k.minimum(depth - first, self._length)
            self._part.add_products([line.shifted(first) for line in left], panel.shifted(first), terms, ahead)
            self._terms_in_part.value += terms
            with k.when(self._terms_in_part.value >= self._length):
                self.finish()

    def finish(self) -> None:
        self._terms_in_part.value = 0
        self._part.finish()
        for totals, parts in zip(self.rows, self._part.rows):
            for total, part in zip(totals, parts):
                total.value += part.value
                part.value = 0
        self._part.start()
