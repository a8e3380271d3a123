"""How a matrix product is cut up: into register tiles, into blocks that the cache holds, and into tasks."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.jit import RegisterTile, Target
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.gemm import Gemm
from tilewright.runtime.memory import CACHE_LINE, ceil_div
from tilewright.runtime.planner import Planner

MANY_ROWS = 840
"""Every height divides this, so no tile is favoured by it."""
_FMA_LATENCY = 4
_LOADS_PER_CYCLE = 2
# A deep panel outgrows L1, so each tile reads it from L2. On 16 rows, 4x4 tiles waited for that, and 8x2 saved 22%.
_L2_CYCLES_PER_LINE = 2.5
# A float32 sum of this many terms is off by 7e-6 of the largest result.
_MOST_TERMS = 1 << 15
# The terms in each part of such a sum, and in each part of one that is worth 5% more time for a third of the error.
_LONG_PART, _CAREFUL_PART = 2048, 64
# Each tile is another kernel to compile, so an unusual one has to save this share of the time. On more rows than
# these it saves little, and a model that meets many sizes would keep stopping for kernels.
_WORTH_A_KERNEL, _FEW_ROWS = 0.04, 56


class Tiling(NamedTuple):
    """The tiles of a product with `rows` by `columns` sums."""

    dtype: np.dtype
    tile: RegisterTile
    rows: int
    columns: int
    width: int
    step_cycles: float
    """The time that one tile takes for one step of the sum."""

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.tile.rows)

    def cycles(self, depth: int) -> float:
        """The time of the arithmetic, with that of the tiles' unused rows and lanes, and of storing the sums."""
        return self.tiles * self.panels * (depth * self.step_cycles + 2 * self.tile.rows * self.tile.vectors)

    def gemm(self, epilogue: Epilogue, depth: int = 0, careful: bool = False) -> Gemm:
        part = _CAREFUL_PART if careful else _LONG_PART if depth > _MOST_TERMS else 0
        return Gemm(self.dtype, self.tile, self.columns % self.width != 0, epilogue, part)


@lru_cache(maxsize=4096)
def choose_tiling(target: Target, dtype: np.dtype, rows: int, columns: int, may_narrow: bool = False) -> Tiling:
    """The fastest tile. Its width depends on the columns alone, so weights are packed once for all sizes of input.

    With `may_narrow`, few rows may get half that width, which costs a second packing. Such a tile can be taller, and
    then asks less of L2.
    """
    lanes = target.lanes(dtype)

    def step_cycles(tile: RegisterTile) -> float:
        return max(tile.rows * tile.vectors / target.multiply_adds, sum(tile) / _LOADS_PER_CYCLE, _FMA_LATENCY)

    def covering(tile: RegisterTile, rows: int) -> int:
        return ceil_div(rows, tile.rows) * ceil_div(columns, tile.vectors * lanes)

    def time_on_few(tile: RegisterTile) -> float:
        reading = tile.vectors * target.vector_bytes / CACHE_LINE * _L2_CYCLES_PER_LINE
        return covering(tile, rows) * max(step_cycles(tile), reading)

    best = min(target.gemm_tiles, key=lambda tile: covering(tile, MANY_ROWS) * step_cycles(tile))
    if rows == 1:
        best = RegisterTile(1, best.vectors)
    elif rows <= _FEW_ROWS:
        halves = [tile for tile in target.gemm_tiles if may_narrow and tile.vectors == best.vectors / 2]
        for tallest in [best, *halves]:
            other = min(
                (RegisterTile(height, tallest.vectors) for height in range(tallest.rows, 3, -1)), key=time_on_few
            )
            best = other if time_on_few(other) < (1 - _WORTH_A_KERNEL) * time_on_few(best) else best
    return Tiling(dtype, best, rows, columns, best.vectors * lanes, step_cycles(best))


class Tasks(NamedTuple):
    """Each of `total` tasks takes `block` rows and `panels` panels."""

    total: int
    block: int
    panels: int


def split_into_tasks(
    planner: Planner, tiling: Tiling, groups: int, depth: int, most_rows: int, each_thread: int = 4
) -> Tasks:
    """Cut `groups` products into blocks of up to `most_rows`, and then further until `each_thread` tasks go to each."""
    if not (groups and tiling.tiles and tiling.panels):
        return Tasks(0, 1, 1)
    tiles, panels, threads = tiling.tiles, tiling.panels, planner.threads
    units = groups * tiles * panels
    wanted = ceil_div(units, planner.share(units, tiling.cycles(depth) / (tiles * panels), each_thread))
    blocks, parts = ceil_div(tiles, max(1, most_rows // tiling.tile.rows)), 1
    if groups * blocks < wanted:
        # Tasks that share rows each read those pixels, and tasks that share panels each read those weights.
        if tiling.rows >= tiling.columns:
            blocks = min(tiles, ceil_div(wanted, groups))
        parts = min(panels, ceil_div(wanted, groups * blocks))
        blocks = min(tiles, max(blocks, ceil_div(wanted, groups * parts)))
    if wanted > 1 and groups * blocks * parts % threads:
        if parts > 1 or tiling.rows < tiling.columns:
            parts = min(panels, ceil_div(parts, threads) * threads)
        else:
            blocks = ceil_div(blocks, threads) * threads
    block, each = ceil_div(tiles, blocks), ceil_div(panels, parts)
    return Tasks(groups * ceil_div(tiles, block) * ceil_div(panels, each), block * tiling.tile.rows, each)


def rows_in_cache(target: Target, row_bytes: int) -> int:
    """The rows of a block. Every panel passes over its pixels, so they take a quarter of L2 at most."""
    return max(24, min(target.l2_bytes // 4 // max(row_bytes, 1), 256))


def streams_input(target: Target, tiling: Tiling, depth: int) -> bool:
    """Whether a kernel should fetch its input ahead, and not its weights, which stay in L2 from block to block."""
    # The input is to the weights as the rows are to the columns, and only one of them can be fetched.
    weight_bytes = depth * tiling.columns * tiling.dtype.itemsize
    return tiling.rows > 2 * tiling.columns and weight_bytes <= target.l2_bytes // 2
