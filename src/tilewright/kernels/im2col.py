"""Convolution as a matrix product of patches, which are gathered one cache-sized block at a time."""

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Gemm, Split, from_matrix, multiply_block, panels_argument
from tilewright.kernels.loops import dot, product, walk
from tilewright.kernels.window import RowMap, Sliding, inside


def im2col(k: Builder, gemm: Gemm, rank: int) -> None:
    """out[pixel, o] = epilogue(patches[pixel, :] @ weights[:, o]), where a patch is a window of the channels-last `x`.

    offsets[t] is how far tap t lies from the first, in memory and then on each axis. `run` taps lie end to end.
    """
    x, zeros = k.tensor("x", gemm.dtype, rank + 2), k.tensor("zeros", gemm.dtype, 1)
    weights, out = panels_argument(k, "weights", gemm, 4), Output(k, gemm.dtype, gemm.epilogue)
    window, rows, offsets, run = Sliding(k, rank), RowMap(k, rank), k.tensor("offsets", INT64, 2), k.size("run")
    channels, out_channels = k.size("channels"), k.size("out_channels")
    patches, out_rows = k.scratch("patches", gemm.dtype, 2), k.scratch("out_rows", INT64, 1)
    size, grid = x.shape[1:-1], (x.shape[0], *window.out_size)
    split = Split(k, product(grid), weights)

    def gather(source: View, patch: View, length: Value) -> None:
        # The last vector may spill past the run. The next run, or the row's spare end, takes that.
        with k.loop(0, length, k.target.lanes(gemm.dtype)) as c:
            patch.store(c, value=source.vector(c, count=length - c))

    with walk(k, split.start, split.stop, grid) as (pixel, number):
        out_rows.store(number - split.start, value=rows.row(pixel))
        corner, patch = window.corner(pixel[1:]), patches[number - split.start]
        origin = x.moved(dot([pixel[0], *corner], x.strides) + split.group * channels).restrided((channels,), (1,))
        far = [first + reach for first, reach in zip(corner, window.reach([taps - 1 for taps in window.taps]))]
        is_interior = inside(corner, size) & inside(far, size)
        with k.when(is_interior), k.loop(0, offsets.shape[0], run) as tap:
            gather(origin.moved(offsets.load(tap, 0)), patch.shifted(tap * channels), run * channels)
        with k.when(~is_interior), k.loop(offsets.shape[0]) as tap:
            position = [first + offsets.load(tap, 1 + axis) for axis, first in enumerate(corner)]
            source = origin.moved(offsets.load(tap, 0)).where(inside(position, size), zeros)
            gather(source, patch.shifted(tap * channels), channels)

    block = Block(split.count, out_rows.load, split.panels, split.group * out_channels, out_channels)
    multiply_block(k, gemm, block, weights[split.group], out, from_matrix(patches))
