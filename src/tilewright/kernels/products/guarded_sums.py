"""Exact sums of bytes, on the x86 CPUs without VNNI, whose fast instruction for them can saturate.

`vpmaddubsw` saturates only where a large pair of pixels meets a large pair of weights. After a ReLU few pairs of pixels
are large, and in a trained layer few pairs of weights. So one of the two is tested, and only a step that holds such a
pair is widened to 16 bits. A step is one word of four terms.
"""

from collections.abc import Sequence
from enum import Enum

from tilewright.jit import INT8, INT16, INT32, INT64, UINT8, Builder, Index, RegisterTile, Value, View, products
from tilewright.kernels.loops import pieces
from tilewright.kernels.products.prefetch import Lookahead
from tilewright.kernels.products.sums import Sums

_TERMS = products.BYTE_PRODUCTS.terms
# One int64 holds a bit for each step of a part.
STEPS_IN_PART = 64
# A part is widened whole if more than one in so many of its steps is large.
_CROWDED = 4


class Guard(Enum):
    """What keeps products of bytes from saturating."""

    PIXELS = "the kernel tests each tile's pixels"
    WEIGHTS = "a table marks the steps of each panel that have large weights"
    NONE = "no pair of weights is large"


class GuardedSums(Sums):
    """`large_weights[part]` has a bit for each step of the panel that must be widened. Or else pixels are tested."""

    def __init__(self, k: Builder, tile: RegisterTile, large_weights: View | None = None) -> None:
        super().__init__(k, products.BYTE_PRODUCTS, tile, products.add_small_byte_products)
        self._large_weights = large_weights

    def add_products(self, pixels: Sequence[View], panel: View, depth: Index, ahead: Lookahead | None = None) -> None:
        k = self.k
        all_steps = pieces(self.k.index(depth), _TERMS)
        with k.loop(0, all_steps, STEPS_IN_PART) as first:
            end = k.minimum(first + STEPS_IN_PART, all_steps)
            if self._large_weights is None:
                bits = self._large_steps(pixels, first, end)
            else:
                bits = self._large_weights.load(first // STEPS_IN_PART)
            # Where many steps are large, leaving the fast loop for each costs more than widening the whole part.
            is_crowded = k.intrinsic("ctpop", bits) * _CROWDED > end - first
            widened_steps = k.select(is_crowded, end - first, 1)
            large = k.variable(k.select(is_crowded, 1, bits))
            position = k.variable(first)
            with k.repeat() as leave_if:
                # Run up to the next large step. With no bit left, that lies at the end of the part or past it.
                stop = k.minimum(first + k.trailing_zeros(large.value), end)
                start = position.value * _TERMS
                rest = [line.shifted(start) for line in pixels]
                super().add_products(rest, panel.shifted(start), stop * _TERMS - start, ahead)
                leave_if(stop >= end)
                self._add_widened(pixels, panel, stop * _TERMS, (stop + widened_steps) * _TERMS)
                large.value &= large.value - 1
                position.value = stop + widened_steps

    def _large_steps(self, pixels: Sequence[View], first: Value, end: Value) -> Value:
        """A bit for each step from `first` on, which is set if any row has a large pair there."""
        k = self.k
        bits = self.k.variable(0)
        ones = k.constant(1, INT8, _TERMS * self.lanes)

        def test(step: Value, count: Value | None) -> None:
            vectors = [line.as_line(INT32).vector(step, count=count).reinterpret(UINT8) for line in pixels]
            largest, *others = (products.saturated_pairs(k, vector, ones) for vector in vectors)
            for pairs in others:
                largest = k.maximum(largest, pairs)
            excess = k.maximum(largest, products.LARGEST_SAFE_PIXEL_PAIR) - products.LARGEST_SAFE_PIXEL_PAIR
            is_large = excess.reinterpret(INT32) > 0
            bits.value |= k.mask_bits(is_large).astype(INT64) << (step - first)

        with k.loop(first, end, self.lanes) as step:
            is_whole = step + self.lanes <= end
            with k.when(is_whole):
                test(step, None)
            with k.when(~is_whole):
                test(step, end - step)
        return bits.value

    def _add_widened(self, pixels: Sequence[View], panel: View, start: Value, stop: Value) -> None:
        """The even terms and then the odd ones. Multiplying two bytes by (1, 0) or (0, 1) widens one of them."""
        k = self.k
        with k.loop(2) as parity, k.loop(start, stop, _TERMS) as c:
            selector = (k.constant(1, INT16) << (8 * parity).astype(INT16)).splat(2 * self.lanes).reinterpret(INT8)
            weights = [products.saturated_pairs(k, selector, each) for each in self._weights(panel, c)]
            for sums, line in zip(self.rows, pixels):
                pixel = products.saturated_pairs(k, self._pixel(line, c), selector)
                for total, weight in zip(sums, weights):
                    total.value = products.add_products(k, total.value, pixel, weight)
