"""Plans the skipping of zero inputs: which tiles a kernel gets beside its dense one, and what they should save."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.jit import FLOAT32, INT64, RegisterTile, Target
from tilewright.kernels.products.nonzeros import ENTRY_WORDS, MOST_SLAB_TERMS, TERMS_AT_ONCE
from tilewright.kernels.products.skipping import SPARE_ROWS, WHOLE, Rates
from tilewright.kernels.products.skipping_tile import SkippingTile
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

_MOST_ROWS = 4
_MOST_PANELS = 4
# A block's first row skips nothing, and each slab of weights has to reach L1. On fewer rows, that eats the gain.
_LEAST_BLOCK_ROWS = 12
_USUAL_BLOCK_ROWS = 96
# A tile is more code to compile, so it has to save this share of the dense time, beyond what an earlier one saves.
_WORTH_A_TILE = 0.07
# Beside its multiply-adds and loads, a step finds the next term, clears its bit, scales it and branches.
_STEP_INSTRUCTIONS = 4
_NO_TALLY = Array.of(np.zeros(1, INT64)).sliced(0, 0, 0)


class _Zeros(NamedTuple):
    """A kind of data. With a share z of zeros, n neighbouring rows have z ** (n ** independence) of them in common."""

    share: float
    independence: float

    def share_left(self, rows: int) -> int:
        return round(WHOLE * (1 - self.share ** (rows**self.independence)))


# The mean of the pointwise layers in a trained ResNet-50, on photos.
_AFTER_RELU = _Zeros(0.55, independence=0.38)
# Zeros that fall at random. Only a tile of one row finds many of them.
_SCATTERED = _Zeros(0.75, independence=1)


class Skipping(NamedTuple):
    """How a product may skip zeros. Each of its rows has `lines` lines of `length` neighbouring terms."""

    tiles: tuple[SkippingTile, ...]
    rates: tuple[Rates, ...]
    slab_terms: int
    lines: int
    length: int
    expected_zeros: float
    """The share that estimates count on."""

    @property
    def panels(self) -> int:
        """The panels of the tile that real data mostly takes. A task is best given a multiple of them."""
        return self.tiles[0].panels

    def saved_cycles(self, rows: int, panels: int) -> float:
        """The time that skipping is expected to save on so many rows and panels."""
        zeros = _AFTER_RELU._replace(share=self.expected_zeros)
        savings = [_saving(tile, rates, rows, panels, zeros) for tile, rates in zip(self.tiles, self.rates)]
        return max(0, *savings) * typical(self.lines * self.length) / WHOLE

    def arguments(self, planner: Planner, rows: int, width: int) -> dict[str, Any]:
        """The fields of a kernel's `SkippingArguments`, for tasks of up to `rows` rows."""
        slabs = self.lines * ceil_div(self.length, self.slab_terms)
        widest = max(tile.panels for tile in self.tiles)
        if planner.report and planner.step.tally is None:
            planner.step.tally = np.zeros(1, INT64)
        return {
            **{f"rates{number}": rates for number, rates in enumerate(self.rates)},
            "slab_terms": self.slab_terms,
            "entries": planner.scratch((slabs, rows, ENTRY_WORDS), INT64),
            "waiting": planner.scratch((rows + SPARE_ROWS, widest * width), FLOAT32),
            "tally": _NO_TALLY if planner.step.tally is None else Array.of(planner.step.tally),
        }


class Dense(NamedTuple):
    """The dense tiling of a float32 product, at typical sizes."""

    tile: RegisterTile
    step_cycles: float
    panels: int


def plan_skipping(
    target: Target, dense: Dense, rows: int, lines: int, length: int, input_zeros: float | None
) -> Skipping | None:
    """A product's skipping, or None if it is not worth the code. `input_zeros` is as in `Problem`."""
    if input_zeros == 0 or typical(rows) < _LEAST_BLOCK_ROWS or not typical(lines * length) or not dense.panels:
        return None
    tiles, rates, slab_terms = _best_tiles(target, dense, typical(length))
    return Skipping(tiles, rates, slab_terms, lines, length, input_zeros or 0) if tiles else None


@lru_cache(maxsize=1024)
def _best_tiles(target: Target, dense: Dense, length: int) -> tuple[tuple[SkippingTile, ...], tuple[Rates, ...], int]:
    """The best tile for each kind of data, their rates, and the terms of a slab."""
    fitting = _fitting_tiles(target, dense)
    slabs = {tile: _slab_terms(target, dense, tile, length) for tile in fitting}
    own_rates = {tile: _rates(target, dense, tile, length, slabs[tile]) for tile in fitting}
    least = _WORTH_A_TILE * WHOLE * _USUAL_BLOCK_ROWS * dense.panels * dense.step_cycles / dense.tile.rows
    tiles: list[SkippingTile] = []
    for zeros in (_AFTER_RELU, _SCATTERED):
        savings = {tile: _saving(tile, own_rates[tile], _USUAL_BLOCK_ROWS, dense.panels, zeros) for tile in fitting}
        best = max(savings, key=savings.__getitem__)
        if savings[best] > least + max([0, *(savings[tile] for tile in tiles)]):
            tiles.append(best)
    slab_terms = min((slabs[tile] for tile in tiles), default=0)
    return tuple(tiles), tuple(_rates(target, dense, tile, length, slab_terms) for tile in tiles), slab_terms


def _fitting_tiles(target: Target, dense: Dense) -> list[SkippingTile]:
    """Each row takes a register for its factor. One is for the weights, and one for a product if there is no FMA."""
    return [
        SkippingTile(rows, panels)
        for panels in range(1, min(dense.panels, _MOST_PANELS) + 1)
        for rows in range(1, _MOST_ROWS + 1)
        if rows * (panels * dense.tile.vectors + 1) + 2 <= target.registers
    ]


def _slab_terms(target: Target, dense: Dense, tile: SkippingTile, length: int) -> int:
    """The terms of each slab, when a line is cut evenly into slabs whose weights stay in L1."""
    term_bytes = tile.panels * dense.tile.vectors * target.vector_bytes
    fitting = int(target.l1_bytes * target.timings.skipping_l1_share) // term_bytes
    most = min(max(fitting // TERMS_AT_ONCE, 1) * TERMS_AT_ONCE, MOST_SLAB_TERMS)
    return round_up(ceil_div(length, ceil_div(length, most)), TERMS_AT_ONCE)


def _rates(target: Target, dense: Dense, tile: SkippingTile, length: int, slab_terms: int) -> Rates:
    timings = target.timings
    vectors = tile.panels * dense.tile.vectors
    sums = tile.rows * vectors
    # With one row, each multiply-add loads its own weights.
    instructions = sums + tile.rows + vectors * (tile.rows > 1) + tile.panels + _STEP_INSTRUCTIONS
    step = max(
        sums / timings.multiply_adds,
        (tile.rows + vectors) / timings.loads_per_cycle * timings.skipping_load_slowdown,
        instructions / timings.instructions_per_cycle,
        timings.multiply_add_latency,
    )
    slabs_per_term = ceil_div(length, slab_terms) / length
    between_steps = (timings.skipping_slab_cycles + timings.skipping_sum_cycles * sums) * slabs_per_term
    rates = Rates(
        dense=dense.step_cycles / dense.tile.rows - between_steps / (tile.rows * tile.panels),
        step=step / (tile.rows * tile.panels),
        panel=dense.tile.vectors * target.vector_bytes / target.line_bytes * timings.skipping_line_cycles,
        row=timings.listing_slab_cycles * slabs_per_term + timings.listing_vector_cycles / target.lanes(FLOAT32),
    )
    return Rates(*(round(WHOLE * cycles) for cycles in rates))


def _saving(tile: SkippingTile, rates: Rates, rows: int, panels: int, zeros: _Zeros) -> int:
    saving: int = rates.saving(rows, panels // tile.panels * tile.panels, zeros.share_left(tile.rows))
    return saving
