"""Convolution as a matrix product of patches, which are gathered one cache-sized block at a time."""

import numpy as np

from tilewright.jit import INT64, Builder, KernelTarget, Value, View
from tilewright.kernels.elementwise.epilogue import Output
from tilewright.kernels.loops import product, runs
from tilewright.kernels.products.gemm import (
    Block,
    BlockProduct,
    Gemm,
    TaskShare,
    conversion_record,
    from_matrix,
    panels_argument,
)
from tilewright.kernels.window import RowMap, Windows


def im2col(k: Builder, gemm: Gemm, rank: int) -> None:
    """out[pixel, o] = epilogue(patches[pixel, :] @ weights[:, o]), where a patch is the pixel's window."""
    windows = k.record("windows", Windows, gemm.dtype, rank)
    weights = panels_argument(k, "weights", gemm, 4)
    out = k.record("out", Output, gemm.result_type, gemm.epilogue)
    out_rows = k.record("out_rows", RowMap, rank)
    out_channels = k.size("out_channels")
    conversion = k.record("conversion", conversion_record, gemm)
    patches = k.scratch("patches", gemm.dtype, 2)
    row_numbers = k.scratch("row_numbers", INT64, 1)
    task = k.record("task", TaskShare, product(windows.grid), weights)

    with runs(k, task.start, task.stop, windows.grid) as (first_pixel, number, length):
        slot = number - task.start
        with k.loop(length) as step:
            row_numbers.store(slot + step, value=out_rows.row(first_pixel) + step * out_rows.steps[-1])
        _gather_line(k, windows, first_pixel, length, task.group, patches.shifted(slot))

    block = Block(task.count, row_numbers.load, task.panels, task.group * out_channels, out_channels, has_table=True)
    patches = patches.restrided((task.count, windows.taps * windows.channels), patches.strides)
    conversion = conversion._replace(group=task.group)
    accumulate = from_matrix(gemm, conversion, patches, task.count)
    BlockProduct(gemm, block, conversion, accumulate, out).multiply(weights[task.group])


def _gather_line(
    k: Builder, windows: Windows, first_pixel: list[Value], length: Value, group: Value, out: View
) -> None:
    """The patches of neighbouring pixels of a line. Only those that touch the padding test each tap."""
    channels = windows.channels
    start, stop = windows.interior(first_pixel, length)
    first_offset, _, _ = windows.locate(first_pixel, group)
    with k.when(start < stop), k.loop(0, windows.taps, windows.run) as tap, k.loop(start, stop) as step:
        source = windows.under(first_offset + step * windows.spacing, tap)
        _copy_run(k, source, out[step].shifted(tap * channels), windows.run * channels)
    with k.loop(length - (stop - start)) as number:
        step = k.select(number < start, number, number + stop - start)
        offset, _, corner = windows.locate([*first_pixel[:-1], first_pixel[-1] + step], group)
        with k.loop(windows.taps) as tap:
            _copy_run(k, windows.under_or_padding(offset, corner, tap), out[step].shifted(tap * channels), channels)


def copied_lanes(target: KernelTarget, dtype: np.dtype) -> int:
    """How many elements one step of a copy moves. Without masks for bytes, short steps suit short runs."""
    return 8 if dtype.itemsize == 1 and not target.cheap_masks else target.lanes(dtype)


def _copy_run(k: Builder, source: View, destination: View, length: Value) -> None:
    lanes = copied_lanes(k.target, source.dtype)
    with k.when(length < lanes):
        # The vector spills past the run. The next run, or the row's spare end, takes that.
        destination.store(0, value=source.vector(0, count=length, lanes=lanes))
    with k.when(length >= lanes), k.loop(0, length, lanes) as c:
        # The last vector overlaps the one before it, and so needs no mask.
        start = k.minimum(c, length - lanes)
        destination.store(start, value=source.vector(start, lanes=lanes))
