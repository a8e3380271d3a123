"""How a matrix product is cut up: into register tiles, into blocks that the cache holds, and into tasks."""

from functools import lru_cache
from typing import Any, NamedTuple

from tilewright.jit import FLOAT32, RegisterTile, Target
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.products.gemm import Gemm
from tilewright.routines.formats.base import NumberFormat
from tilewright.routines.formats.plain import PairedPlain
from tilewright.routines.packing import PanelLayout
from tilewright.routines.skipping import Dense, Skipping, plan_skipping
from tilewright.runtime.array import Array
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, maximum, minimum, typical

MANY_ROWS = 840
"""A count of rows that every tile's height divides, so that it favours no tile."""
MOST_UNBROKEN_TERMS = 1 << 15
"""A float32 sum of this many terms is off by 7e-6 of the largest result, so longer ones are made in parts."""
_TERMS_IN_PART = 2048
# Each tile is another kernel to compile, so an unusual height has to save this share of the time.
_WORTH_A_KERNEL = 0.04
# On more rows than this, an unusual height saves too little to be worth looking for.
_FEW_ROWS = 56
# A lower tile has too few sums to hide the latency of a multiply-add.
_LEAST_HEIGHT = 4
# A slab of weights has to reach L1 once for each block, which takes as long as skipping does on about five rows.
_LEAST_SKIPPING_ROWS = 96
# A thread with rows of its own reads all the weights, but takes no pixels from another thread's cache. That pays once
# it has one row for so many terms of the sum. Splitting 14x14 maps this way made MobileNetV2 3% faster on two threads.
_TERMS_FOR_A_ROW = 2
# Networks have their channels in multiples of 8, which fill any shorter vector.
_LEAST_PAIRED_LANES = 16
# Each step of the inner loop also prefetches, moves three pointers and branches.
_LOOP_INSTRUCTIONS = 5


class Tiling(NamedTuple):
    """The tiles of a product with `rows` by `columns` sums."""

    number_format: NumberFormat
    tile: RegisterTile
    rows: int
    columns: int
    width: int
    step_cycles: float
    """The time that one tile takes for one step of the sum."""
    finishing_cycles: float
    """The time to finish and store one vector of sums."""
    pairs_rows: bool = False
    """Whether two rows share their last vector, as in `PairedSums`."""
    skipping: Skipping | None = None

    def with_skipping(self, target: Target, lines: int, length: int, input_zeros: float | None) -> "Tiling":
        """This tiling, able to skip zeros if that may gain. A row has `lines` lines of `length` neighbouring terms."""
        is_float32 = self.number_format.is_plain and self.number_format.dtype == FLOAT32
        if not is_float32 or lines * length > MOST_UNBROKEN_TERMS:
            return self
        dense = Dense(self.tile, self.step_cycles, typical(self.panels))
        return self._replace(skipping=plan_skipping(target, dense, self.rows, lines, length, input_zeros))

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.tile.rows)

    def tile_cycles(self, depth: int) -> float:
        """The time of one tile's arithmetic, and of finishing its sums."""
        steps = ceil_div(typical(depth), self.number_format.types.terms)
        return steps * self.step_cycles + self.finishing_cycles * self.tile.rows * self.tile.vectors

    def cycles(self, depth: int) -> float:
        """The time of all tiles, with their unused rows and lanes."""
        return typical(self.tiles) * typical(self.panels) * self.tile_cycles(depth)

    def gemm(self, epilogue: EpilogueOptions, depth: int = 0) -> Gemm:
        """A kernel's options, for sums of `depth` terms."""
        is_long = self.number_format.types.sums.kind == "f" and depth > MOST_UNBROKEN_TERMS
        is_ragged = is_open(self.columns) or self.columns % self.width != 0
        part = _TERMS_IN_PART if is_long else 0
        skipping = self.skipping.tiles if self.skipping else ()
        number_format = self.number_format.for_kernels()
        if self.pairs_rows:
            number_format = PairedPlain(number_format.dtype, number_format.types)
        return Gemm(number_format, self.tile, is_ragged, epilogue, part, skipping)

    def conversion(self, planner: Planner, layout: PanelLayout, zero_point: Array | None, rows: int) -> dict[str, Any]:
        """The fields of a kernel's `conversion_record`, for tasks of up to `rows` rows."""
        types = self.number_format.types
        fields: dict[str, Any] = self.number_format.arguments(planner, layout, zero_point, rows)
        if self.number_format.converts_rows:
            length = round_up(layout.depth_block or layout.depth, planner.target.lanes(types.sums))
            # Rows that lie an odd number of cache lines apart share no sets of the cache.
            stride = length if is_open(length) else odd_lines(length, types.left)
            fields["rows"] = planner.scratch((rows, stride), types.left)
        if self.skipping:
            fields["skipping"] = self.skipping.arguments(planner, rows, self.width)
        return fields


def choose_tiling(
    target: Target, number_format: NumberFormat, rows: int, columns: int, may_narrow: bool = False, width: int = 0
) -> Tiling:
    """The fastest tile. Its width depends on the columns alone, so weights are packed once for all sizes of input.

    With `may_narrow`, few rows may get half that width. Such a tile can be taller, and then asks less of L2.
    A given `width` is that of weights which are packed already, and leaves only the height to choose.
    """
    # Few rows get a tile that fits their number, which an open size does not have.
    usual_rows = MANY_ROWS if is_open(rows) and typical(rows) > 1 and not may_narrow else typical(rows)
    tile = _fastest_tile(target, number_format, usual_rows, typical(columns), may_narrow, width)
    lanes = target.lanes(number_format.types.sums)
    width = tile.vectors * lanes
    step_cycles = _step_cycles(target, number_format, tile)
    tiling = Tiling(number_format, tile, rows, columns, width, step_cycles, number_format.finishing_cycles(target))
    ends_in_half = lanes >= _LEAST_PAIRED_LANES and not is_open(columns) and 0 < columns <= width - lanes // 2
    if ends_in_half and number_format.is_plain and number_format.has_float_sums:
        paired_cycles = _step_cycles(target, number_format, tile, pairs=tile.rows // 2)
        if paired_cycles < (1 - _WORTH_A_KERNEL) * step_cycles:
            return tiling._replace(step_cycles=paired_cycles, pairs_rows=True)
    return tiling


@lru_cache(maxsize=4096)
def _fastest_tile(
    target: Target, number_format: NumberFormat, rows: int, columns: int, may_narrow: bool, width: int
) -> RegisterTile:
    lanes = target.lanes(number_format.types.sums)
    tallest = [tile for tile in number_format.tiles(target) if width in (0, tile.vectors * lanes)]

    def tile_count(tile: RegisterTile, rows: int) -> int:
        return ceil_div(rows, tile.rows) * ceil_div(columns, tile.vectors * lanes)

    def time_on_few_rows(tile: RegisterTile) -> float:
        reading = tile.vectors * target.vector_bytes / target.line_bytes * target.timings.l2_cycles_per_line
        return tile_count(tile, rows) * max(_step_cycles(target, number_format, tile), reading)

    best = min(tallest, key=lambda tile: tile_count(tile, MANY_ROWS) * _step_cycles(target, number_format, tile))
    if rows == 1:
        return RegisterTile(1, best.vectors)
    if rows <= _FEW_ROWS:
        halves = [tile for tile in tallest if may_narrow and tile.vectors == best.vectors / 2]
        for height, vectors in [best, *halves]:
            lower = [RegisterTile(each, vectors) for each in range(height, min(height, _LEAST_HEIGHT) - 1, -1)]
            other = min(lower, key=time_on_few_rows)
            if time_on_few_rows(other) < (1 - _WORTH_A_KERNEL) * time_on_few_rows(best):
                best = other
    return best


def _step_cycles(target: Target, number_format: NumberFormat, tile: RegisterTile, pairs: int = 0) -> float:
    """The time of one step. Each of the `pairs` of rows that share a vector trades a multiply-add for a blend."""
    products = tile.rows * tile.vectors - pairs
    multiplying = products * number_format.multiply_cycles(target) + pairs * target.timings.blend_cycles
    loading = (tile.rows + tile.vectors) / target.timings.loads_per_cycle
    instructions = tile.rows * tile.vectors + tile.rows + tile.vectors + _LOOP_INSTRUCTIONS
    issuing = instructions / target.timings.instructions_per_cycle
    return max(multiplying, loading, issuing, target.timings.multiply_add_latency)


class Tasks(NamedTuple):
    """Each of `total` tasks takes `panels` panels, and one of `blocks`, which has at most `block` rows."""

    total: int
    block: int
    panels: int
    blocks: int
    height: int
    """The rows of a tile."""

    def share(self) -> dict[str, int]:
        """The fields of a kernel's `TaskShare`."""
        return {"blocks": self.blocks, "height": self.height, "panels": self.panels}


def split_into_tasks(
    planner: Planner,
    tiling: Tiling,
    groups: int,
    depth: int,
    most_rows: int,
    each_thread: int = 4,
    least_own_rows: int = 0,
) -> Tasks:
    """Cut `groups` products into blocks of about `most_rows`, and then further until each thread has `each_thread`.

    Threads share the rows of a wide product and split its panels, unless each can have `least_own_rows`.
    By default that follows from the depth.
    """
    if not (groups and tiling.tiles and tiling.panels):
        return Tasks(0, 1, 1, 1, 1)
    if tiling.number_format.converts_rows or tiling.skipping:
        # Tasks that share rows each convert them, or list their zeros, so then there are fewer tasks.
        each_thread = min(each_thread, 2)
    usual = tiling._replace(rows=typical(tiling.rows), columns=typical(tiling.columns))
    height = tiling.tile.rows
    most_tiles = max(1, round(most_rows / height))
    own_blocks = usual.rows // (least_own_rows or _least_own_rows(tiling, depth))
    blocks, parts = _blocks_and_parts(planner, usual, typical(groups), depth, most_tiles, each_thread, own_blocks)
    if is_open(tiling.tiles):
        # A larger input of the same class needs more blocks, and a smaller one only those that occupy the threads.
        for_threads = blocks if blocks > ceil_div(usual.tiles, most_tiles) + planner.threads - 1 else 1
        multiple = planner.threads if blocks % planner.threads == 0 else 1
        blocks = round_up(maximum(ceil_div(tiling.tiles, most_tiles), for_threads), multiple)
    blocks = minimum(blocks, tiling.tiles)
    panels = round_up(ceil_div(tiling.panels, parts), tiling.skipping.panels if tiling.skipping else 1)
    total = groups * blocks * ceil_div(tiling.panels, panels)
    return Tasks(total, ceil_div(tiling.tiles, blocks) * height, panels, blocks, height)


def _least_own_rows(tiling: Tiling, depth: int) -> int:
    """The rows for which it pays a thread to read all the weights."""
    # A thread lists the zeros of its own rows far faster than those that another has just written.
    return _LEAST_SKIPPING_ROWS if tiling.skipping else max(typical(depth) // _TERMS_FOR_A_ROW, 1)


def _blocks_and_parts(
    planner: Planner, tiling: Tiling, groups: int, depth: int, most_tiles: int, each_thread: int, own_blocks: int
) -> tuple[int, int]:
    """Into how many blocks to cut the rows, and into how many parts the panels.

    The rows suffice for `own_blocks` blocks that are worth reading all the weights for.
    """
    tiles = tiling.tiles
    panels = tiling.panels
    threads = planner.threads
    units = groups * tiles * panels
    wanted = ceil_div(units, planner.share(units, tiling.tile_cycles(depth), each_thread))
    blocks = ceil_div(tiles, most_tiles)
    parts = 1
    if groups * blocks < wanted:
        # Tasks that share rows each read those rows, and tasks that share panels each read those weights.
        if tiling.rows >= tiling.columns:
            blocks = min(tiles, ceil_div(wanted, groups))
        else:
            blocks = max(blocks, min(threads, own_blocks))
        parts = min(panels, ceil_div(wanted, groups * blocks))
        blocks = min(tiles, max(blocks, ceil_div(wanted, groups * parts)))
    if wanted > 1 and groups * blocks * parts % threads:
        if parts > 1 or (tiling.rows < tiling.columns and round_up(blocks, threads) > own_blocks):
            parts = min(panels, round_up(parts, threads))
        else:
            blocks = round_up(blocks, threads)
    if tiling.skipping:
        parts = _even_parts(ceil_div(panels, tiling.skipping.panels), parts, groups * blocks, threads)
    return blocks, parts


def _even_parts(runs: int, most_parts: int, blocks: int, threads: int) -> int:
    """Into how many parts to cut each block's runs of panels, so that the busiest thread has the fewest runs."""

    def busiest(parts: int) -> int:
        each = ceil_div(runs, parts)
        return ceil_div(blocks * ceil_div(runs, each), threads) * each

    return min(range(most_parts, 0, -1), key=busiest)


def rows_in_cache(target: Target, row_bytes: int) -> int:
    """The rows of a block. Every panel passes over them, so they take a quarter of L2 at most."""
    return max(24, min(target.l2_bytes // 4 // max(typical(row_bytes), 1), 256))


def streams_input(target: Target, tiling: Tiling, depth: int) -> bool:
    """Whether a kernel should fetch its input ahead, and not its weights, which stay in L2 from block to block."""
    # The input is to the weights as the rows are to the columns, and only one of them can be fetched.
    rows = typical(tiling.rows)
    columns = typical(tiling.columns)
    weight_bytes = tiling.number_format.weight_bytes(typical(depth) * columns)
    return rows > 2 * columns and weight_bytes <= target.l2_bytes // 2
