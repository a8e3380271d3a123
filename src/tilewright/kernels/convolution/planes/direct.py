"""Direct convolution on planes. Its register tile is a few filters by a few vectors of pixels."""

from tilewright.jit import Builder, RegisterTile
from tilewright.kernels.convolution.planes.blocks import BlockOptions, BlockOutput, Blocks, Terms
from tilewright.kernels.convolution.planes.copying import RANK
from tilewright.kernels.loops import pieces, product, share, walk


def direct_on_planes(k: Builder, options: BlockOptions, tile: RegisterTile, tile_filters: int) -> None:
    """Sum each window term by term. A task takes `each` blocks, and a block has `block_filters` filters.

    The `tile` of pixels is either one row of several vectors, or one vector in each of several rows.
    """
    blocks = k.record("blocks", Blocks, options)
    terms = k.record("terms", Terms, options.dtype)
    out = k.record("output", BlockOutput, options, blocks.window.out_size, terms)
    each = k.size("each")
    block_filters = k.size("block_filters")
    padded = k.scratch("padded", options.dtype, RANK + 1)

    lanes = k.target.lanes(options.dtype)
    grid = (pieces(terms.filters, block_filters), blocks.images, *blocks.grid, terms.groups)
    with walk(k, *share(k, k.task, each, product(grid)), grid) as ((filter_piece, image, *place, group), _):
        block = blocks.at(image, group, place)
        slices, rows, columns = block.counts
        first_filter, stop_filter = share(k, filter_piece, block_filters, terms.filters)
        blocks.copy(block, [count + halo for count, halo in zip(block.counts, blocks.halo)], padded)
        with (
            k.loop(first_filter, stop_filter, tile_filters) as first,
            k.loop(slices) as depth,
            k.loop(0, rows, tile.rows) as row,
            k.loop(0, columns, tile.vectors * lanes) as column,
        ):
            # A ragged tile repeats the last filter, and reads whatever the scratch holds. Neither is written.
            filters = [terms.filter(group, k.minimum(first + i, stop_filter - 1)) for i in range(tile_filters)]
            lines = [padded[0, depth, row + i].shifted(column) for i in range(tile.rows)]
            sums = terms.sum(filters, [line.shifted(j * lanes) for line in lines for j in range(tile.vectors)])
            with (
                k.loop(k.minimum(stop_filter - first, tile_filters)) as number,
                k.loop(k.minimum(rows - row, tile.rows)) as i,
                k.loop(k.minimum(pieces(columns - column, lanes), tile.vectors)) as j,
            ):
                out.write(block, first + number, (depth, row + i, column + j * lanes), sums[number, i + j])
