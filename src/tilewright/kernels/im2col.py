"""Convolution as a matrix product of patches, which are gathered one cache-sized block at a time."""

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Gemm, Split, from_matrix, multiply_block, panels_argument
from tilewright.kernels.loops import product, walk
from tilewright.kernels.window import RowMap, Windows


def im2col(k: Builder, gemm: Gemm, rank: int) -> None:
    """out[pixel, o] = epilogue(patches[pixel, :] @ weights[:, o]), where a patch is the pixel's window."""
    windows, rows, out_channels = Windows(k, gemm.dtype, rank), RowMap(k, rank), k.size("out_channels")
    weights, out = panels_argument(k, "weights", gemm, 4), k.record("out", Output, gemm.dtype, gemm.epilogue)
    patches, out_rows = k.scratch("patches", gemm.dtype, 2), k.scratch("out_rows", INT64, 1)
    split, channels = Split(k, product(windows.grid), weights), windows.channels

    def gather(source: View, patch: View, length: Value) -> None:
        # The last vector may spill past the run. The next run, or the row's spare end, takes that.
        with k.loop(0, length, k.target.lanes(gemm.dtype)) as c:
            patch.store(c, value=source.vector(c, count=length - c))

    with walk(k, split.start, split.stop, windows.grid) as (pixel, number):
        out_rows.store(number - split.start, value=rows.row(pixel))
        (offset, is_interior, corner), patch = windows.locate(pixel, split.group), patches[number - split.start]
        with k.when(is_interior), k.loop(0, windows.taps, windows.run) as tap:
            gather(windows.under(offset, tap), patch.shifted(tap * channels), windows.run * channels)
        with k.when(~is_interior), k.loop(windows.taps) as tap:
            gather(windows.under_or_padding(offset, corner, tap), patch.shifted(tap * channels), channels)

    block = Block(split.count, out_rows.load, split.panels, split.group * out_channels, out_channels)
    multiply_block(k, gemm, block, weights[split.group], out, from_matrix(patches))
