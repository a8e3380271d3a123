"""The register tile: a few rows by a few vectors of sums, which stay in registers for a whole inner loop."""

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

    def add_products(self, pixels: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        """Add pixels[row][c] * panel[c, :] to each row, over all c below `depth`."""
        done: Index = 0
        if self.k.target.multiplies_by_lane and all(line.strides[-1:] == (1,) for line in pixels):
            done = self._add_by_lane(pixels, panel, depth, ahead)
        with self.k.loop(done, depth, self.types.terms, is_hot=True) as c:
            weights = self._weights(panel, c)
            if ahead is not None:
                ahead.advance()
            for sums, line in zip(self.rows, pixels):
                pixel = self._pixel(line, c)
                for total, weight in zip(sums, weights):
                    total.value = self._add(self.k, total.value, pixel, weight)

    def finish(self) -> None:
        """Call this after the last products, before `rows` is read."""

    def values(self) -> list[list[Value]]:
        return [[total.value for total in row] for row in self.rows]

    def _add_by_lane(self, pixels: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None) -> Value:
        """Load one vector of each row, and take one step for each of its lanes. Returns the terms that this covers."""
        k = self.k
        terms = self.types.terms
        stride = self.lanes * terms
        whole = k.maximum(depth, 0) // stride * stride
        with k.loop(0, whole, stride) as first:
            vectors = [self._as_operand(line.vector(first)) for line in pixels]
            for lane in range(self.lanes):
                if ahead is not None:
                    ahead.advance()
                # One vector of weights at a time: the rows' pixels have taken the registers of the others.
                for j in range(self.tile.vectors):
                    weight = panel.vector(first + lane * terms, j * stride)
                    for sums, vector in zip(self.rows, vectors):
                        sums[j].value = self._add(k, sums[j].value, self._repeated(vector, lane), weight)
        return whole

    def _repeated(self, vector: Value, lane: int) -> Value:
        """One lane's terms in every lane. LLVM folds this into the multiplication."""
        return vector.reinterpret(self.types.sums).shuffle([lane] * self.lanes).reinterpret(self.types.pixels)

    def _as_operand(self, pixels: Value) -> Value:
        """Flipping the top bit of a uint8 gives the int8 that is 128 less."""
        return pixels if pixels.dtype == self.types.pixels else pixels.reinterpret(self.types.pixels) ^ -128

    def _weights(self, panel: View, c: Value) -> list[Value]:
        """One step's weights. In an integer panel, the terms that share a lane of the sums lie side by side."""
        return [panel.vector(c, j * self.lanes * self.types.terms) for j in range(self.tile.vectors)]

    def _pixel(self, line: View, c: Value) -> Value:
        """One step's terms of a pixel, repeated for every lane of the sums."""
        if self.types.terms == 1:
            return line.broadcast(c)
        group = line.vector(c, lanes=self.types.terms).reinterpret(INT32)
        return self._as_operand(group.splat(self.lanes).reinterpret(line.dtype))


class LongSums(Sums):
    """Sums that are made `length` terms at a time, because a large total would lose the low bits of each term."""

    def __init__(self, k: Builder, types: OperandTypes, tile: RegisterTile, length: int) -> None:
        super().__init__(k, types, tile)
        self._part = Sums(k, types, tile)
        self._terms = k.variable(0)
        self._length = length

    def add_products(self, pixels: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        k = self.k
        with k.loop(0, depth, self._length) as first:
            terms = k.minimum(depth - first, self._length)
            self._part.add_products([line.shifted(first) for line in pixels], panel.shifted(first), terms, ahead)
            self._terms.value += terms
            with k.when(self._terms.value >= self._length):
                self.finish()

    def finish(self) -> None:
        self._terms.value = 0
        for totals, parts in zip(self.rows, self._part.rows):
            for total, part in zip(totals, parts):
                total.value += part.value
                part.value = 0
