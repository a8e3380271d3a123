"""Exact sums of bytes, on the x86 CPUs without VNNI, whose fast instruction for them can saturate.

`vpmaddubsw` saturates only where a large pair of inputs meets a large pair of weights. After a ReLU few pairs of inputs
are large, and in a trained layer few pairs of weights. So one of the two is tested, and only a step that holds such a
pair is widened to 16 bits. A step is one word of four terms.
"""

from collections.abc import Sequence

from tilewright.jit import INT8, INT16, INT32, INT64, UINT8, Builder, Index, RegisterTile, Value, View, products
from tilewright.kernels.loops import pieces
from tilewright.kernels.products.prefetch import Lookahead
from tilewright.kernels.products.sums import Sums

_TERMS = products.BYTE_PRODUCTS.terms
# A mask is an int64 with one bit for each step.
STEPS_IN_MASK = 64
TERMS_IN_MASK = STEPS_IN_MASK * _TERMS
# All the steps of a mask are widened if more than one in so many is large.
_CROWDED = 4


class GuardedSums(Sums):
    """`masks` mark the steps of the panel that must be widened. Without them, the left operand is tested."""

    def __init__(self, k: Builder, tile: RegisterTile, masks: View | None = None) -> None:
        super().__init__(k, products.BYTE_PRODUCTS, tile, products.add_small_byte_products)
        self._masks = masks

    def add_products(self, left: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        k = self.k
        all_steps = pieces(self.k.index(depth), _TERMS)
        with k.loop(0, all_steps, STEPS_IN_MASK) as first:
            end = k.minimum(first + STEPS_IN_MASK, all_steps)
            if self._masks is None:
                bits = self._large_steps(left, first, end)
            else:
                bits = self._masks.load(first // STEPS_IN_MASK)
            # Where many steps are large, leaving the fast loop for each costs more than widening them all.
            is_crowded = k.intrinsic("ctpop", bits) * _CROWDED > end - first
            widened_steps = k.select(is_crowded, end - first, 1)
            large = k.variable(k.select(is_crowded, 1, bits))
            position = k.variable(first)
            with k.repeat() as leave_if:
                # Run up to the next large step. With no bit left, that lies at the end of the mask or past it.
                stop = k.minimum(first + k.trailing_zeros(large.value), end)
                start = position.value * _TERMS
                rest = [line.shifted(start) for line in left]
                super().add_products(rest, panel.shifted(start), stop * _TERMS - start, ahead)
                leave_if(stop >= end)
                self._add_widened(left, panel, stop * _TERMS, (stop + widened_steps) * _TERMS)
                large.value &= large.value - 1
                position.value = stop + widened_steps

    def _large_steps(self, left: Sequence[View], first: Value, end: Value) -> Value:
        """A bit for each step from `first` on, which is set if any row has a large pair there."""
        k = self.k
        bits = self.k.variable(0)
        ones = k.constant(1, INT8, _TERMS * self.lanes)

        def test(step: Value, count: Value | None) -> None:
            vectors = [line.as_line(INT32).vector(step, count=count).reinterpret(UINT8) for line in left]
            largest, *others = (products.saturated_pairs(k, vector, ones) for vector in vectors)
            for pairs in others:
                largest = k.maximum(largest, pairs)
            excess = k.maximum(largest, products.LARGEST_SAFE_LEFT_PAIR) - products.LARGEST_SAFE_LEFT_PAIR
            is_large = excess.reinterpret(INT32) > 0
            bits.value |= k.mask_bits(is_large).astype(INT64) << (step - first)

        with k.loop(first, end, self.lanes) as step:
            is_full = step + self.lanes <= end
            with k.when(is_full):
                test(step, None)
            with k.when(~is_full):
                test(step, end - step)
        return bits.value

    def _add_widened(self, left: Sequence[View], panel: View, start: Value, stop: Value) -> None:
        """The even terms and then the odd ones. Multiplying two bytes by (1, 0) or (0, 1) widens one of them."""
        k = self.k
        with k.loop(2) as parity, k.loop(start, stop, _TERMS) as c:
            selector = (k.constant(1, INT16) << (8 * parity).astype(INT16)).splat(2 * self.lanes).reinterpret(INT8)
            vectors = [self.load_weights(panel, c, j) for j in range(self.tile.vectors)]
            weights = [products.saturated_pairs(k, selector, vector) for vector in vectors]
            for sums, line in zip(self.rows, left):
                factor = products.saturated_pairs(k, self.load_left(line, c), selector)
                for total, weight in zip(sums, weights):
                    total.value = products.add_products(k, total.value, factor, weight)
