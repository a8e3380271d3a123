"""Matrix products."""

from tilewright.jit import Target
from tilewright.kernels.products import gemm
from tilewright.routines.elementwise import fill
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.formats.base import NumberFormat
from tilewright.routines.formats.plain import plain
from tilewright.routines.packing import PanelLayout, drop_source
from tilewright.routines.tiling import Tasks, Tiling, choose_tiling, rows_in_cache, split_into_tasks, streams_input
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, typical

# So many rows of a block share one reading of the weights, and take a quarter of L2.
_BLOCK_ROWS = 128
# With shorter rows, storing and loading the sums between depth blocks costs more than the blocks save.
_LEAST_ROW_BYTES = 2048
# Each depth block is packed by calls of its own, so a product of a vast depth is left whole.
_MOST_DEPTH_BLOCKS = 64
# On so many rows, the last cache delivers weights of up to twice L2 as fast as they are used. On two threads of a
# Zen 5, rows of their own made int16 layers on 7x7 and 14x14 maps 8 to 35% faster.
_LEAST_OWN_ROWS = 24
_MOST_SHARED_L2S = 2


def multiply(
    planner: Planner,
    x: Array,
    weights: Array,
    out: Array,
    epilogue: Epilogue,
    number_format: NumberFormat | None = None,
    zero_point: Array | None = None,
    input_zeros: float | None = 0,
) -> None:
    """out = epilogue(x @ weights), for x[batch, row, :] with contiguous rows, and weights[batch, :, column].

    `out` has any shape whose last axis is the columns. Without a `number_format`, all is in the type of `x`.
    `input_zeros` is the share of zeros to expect in `x`, or None if that is unknown. Unless it is 0, they are skipped.
    """
    target = planner.target
    number_format = number_format or plain(x.dtype)
    batch, rows, depth = x.shape
    length = depth if is_open(depth) else depth_block(target, number_format, depth)
    has_depth_blocks = not is_open(depth) and length < depth
    tiling = choose_tiling(target, number_format, rows, weights.shape[2]).with_skipping(target, 1, length, input_zeros)
    layout = PanelLayout.of(weights, tiling.width, length if has_depth_blocks else 0)
    panels = _pack_blocks(planner, number_format, layout) if has_depth_blocks else number_format.pack(planner, layout)
    epilogue_options, arguments = epilogue.bind(planner, out, x)
    most_rows = rows_in_cache(target, length * number_format.types.left.itemsize)
    tasks = _tasks(planner, tiling, batch, depth, most_rows)
    options = tiling.gemm(epilogue_options, length)
    if has_depth_blocks:
        waiting_rows = tasks.panels * (tasks.block + options.spare_rows)
        waiting = planner.scratch((waiting_rows, tiling.width), number_format.result_type)
        arguments["depth_blocks"] = {"length": length, "waiting": waiting}
    planner.call(
        planner.kernel(gemm.matmul, options, has_depth_blocks),
        tasks.total,
        x=x,
        weights=panels,
        conversion=tiling.conversion(planner, layout, zero_point, tasks.block),
        task=tasks.share(),
        streamed=x.strides[1] if streams_input(target, tiling, depth) else 0,
        **arguments,
    )


def _tasks(planner: Planner, tiling: Tiling, batch: int, depth: int, most_rows: int) -> Tasks:
    """Tasks that share rows each convert them, or list their zeros, so such a product has one task for each thread."""
    number_format = tiling.number_format
    weight_bytes = number_format.weight_bytes(typical(depth) * typical(tiling.columns))
    if number_format.converts_rows and weight_bytes <= _MOST_SHARED_L2S * planner.target.l2_bytes:
        return split_into_tasks(planner, tiling, batch, depth, most_rows, each_thread=1, least_own_rows=_LEAST_OWN_ROWS)
    if tiling.skipping and typical(tiling.rows) < typical(tiling.columns):
        return split_into_tasks(planner, tiling, batch, depth, most_rows, each_thread=1)
    return split_into_tasks(planner, tiling, batch, depth, most_rows)


def depth_block(target: Target, number_format: NumberFormat, depth: int) -> int:
    """The terms of one depth block. Their number does not depend on the rows, so that weights are packed once.

    Deep rows leave room in L2 for so few of them that the weights would be read again for every few tiles. On a
    Skylake, 3,072 terms ran at half the speed of six blocks of 512.
    """
    row_bytes = max(target.l2_bytes // 4 // _BLOCK_ROWS, _LEAST_ROW_BYTES)
    most_terms = row_bytes // number_format.types.left.itemsize
    blocks = ceil_div(depth, most_terms)
    if depth < 2 * most_terms or blocks > _MOST_DEPTH_BLOCKS or number_format.needs_whole_rows:
        return depth
    return round_up(ceil_div(depth, blocks), number_format.depth_block_multiple(target))


def _pack_blocks(planner: Planner, number_format: NumberFormat, layout: PanelLayout) -> Array:
    """Pack each depth block by itself, as [(batch, depth block), panel, row, column]."""
    batch, panels = layout.outer
    blocks = layout.blocks()
    panel_shape = number_format.panel_shape(layout.depth_block, layout.width)

    def write(planner: Planner, out: Array) -> None:
        if blocks[-1].depth < layout.depth_block:
            fill(planner, out.sliced(1, len(blocks) - 1, len(blocks)))
        for number, block in enumerate(blocks):
            rows, columns = number_format.panel_shape(block.depth, layout.width)
            place = out.sliced(1, number, number + 1).sliced(3, 0, rows)
            number_format.write_panels(planner, block, place.view((batch, panels, rows, columns)))

    form = (layout.form, layout.depth_block, number_format.packing)
    shape = (batch, len(blocks), panels, *panel_shape)
    is_permutation = number_format.packs_by_permutation
    packed = planner.prepare(layout.weights, form, shape, write, number_format.types.weights, is_permutation)
    if is_permutation:
        drop_source(layout.weights, packed, number_format.stored_type)
    return packed.view((batch * len(blocks), panels, *panel_shape))
