"""The register tile for columns that end in half a vector, as 24 or 40 floats do in vectors of 16."""

from collections.abc import Sequence

from tilewright.jit import Builder, Index, RegisterTile, Value, View
from tilewright.jit.products import OperandTypes
from tilewright.kernels.products.prefetch import Lookahead
from tilewright.kernels.products.sums import Sums


class PairedSums(Sums):
    """From `start` to `finish`, each two rows share one vector for their last columns. The bits are those of `Sums`."""

    def __init__(self, k: Builder, types: OperandTypes, tile: RegisterTile) -> None:
        super().__init__(k, types, tile)
        self._shared = {(i, i + 1): k.variable(k.zeros(types.sums)) for i in range(0, tile.rows - 1, 2)}
        # LLVM would turn a blend by a known mask into a shuffle, which can take a multiply-add's place on Zen.
        self._is_lower = k.first_lanes(k.opaque(self.lanes // 2), self.lanes)

    def start(self) -> None:
        for (i, j), total in self._shared.items():
            total.value = _lower_halves(self.rows[i][-1].value, self.rows[j][-1].value)

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        k = self.k
        last = self.tile.vectors - 1
        with k.loop(depth, is_hot=True) as c:
            weights = [self.load_weights(panel, c, j) for j in range(last)]
            half = panel.vector(c, last * self.lanes, lanes=self.lanes // 2)
            last_weights = half.shuffle([*range(half.lanes)] * 2)
            if ahead is not None:
                ahead.advance()
            for pair, total in self._shared.items():
                factors = [self._add_row(i, left[i], c, weights) for i in pair]
                total.value = k.fma(k.select(self._is_lower, *factors), last_weights, total.value)
            if len(left) % 2:
                self._add_row(-1, left[-1], c, [*weights, half.shuffle([*range(self.lanes)], half.like(0))])

    def finish(self) -> None:
        zeros = self.k.zeros(self.types.sums)
        for (i, j), total in self._shared.items():
            upper = total.value.shuffle([*range(self.lanes // 2, self.lanes)] * 2)
            self.rows[i][-1].value = _lower_halves(total.value, zeros)
            self.rows[j][-1].value = _lower_halves(upper, zeros)

    def _add_row(self, row: int, line: View, c: Value, weights: list[Value]) -> Value:
        """Add one step to a row's first vectors, and give the row's factor."""
        factor = self.load_left(line, c)
        for total, weight in zip(self.rows[row], weights):
            total.value = self.k.fma(factor, weight, total.value)
        return factor


def _lower_halves(first: Value, second: Value) -> Value:
    half = first.lanes // 2
    return first.shuffle([*range(half), *range(first.lanes, first.lanes + half)], second)
