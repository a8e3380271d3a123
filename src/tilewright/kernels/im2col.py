"""Convolution as a matrix product of patches, which are gathered one cache-sized block at a time."""

import numpy as np

from tilewright.jit import INT64, Builder, Target, Value, View
from tilewright.kernels.epilogue import Output
from tilewright.kernels.gemm import Block, Conversion, Gemm, TaskShare, from_matrix, multiply_block, panels_argument
from tilewright.kernels.loops import product, walk
from tilewright.kernels.window import RowMap, Windows


def im2col(k: Builder, gemm: Gemm, rank: int) -> None:
    """out[pixel, o] = epilogue(patches[pixel, :] @ weights[:, o]), where a patch is the pixel's window."""
    windows = k.record("windows", Windows, gemm.dtype, rank)
    weights = panels_argument(k, "weights", gemm, 4)
    out = k.record("out", Output, gemm.sums_type, gemm.epilogue)
    out_rows = k.record("out_rows", RowMap, rank)
    out_channels = k.size("out_channels")
    conversion = k.record("conversion", Conversion, gemm)
    patches = k.scratch("patches", gemm.dtype, 2)
    row_numbers = k.scratch("row_numbers", INT64, 1)
    task = k.record("task", TaskShare, product(windows.grid), weights)

    with walk(k, task.start, task.stop, windows.grid) as (pixel, number):
        row_numbers.store(number - task.start, value=out_rows.row(pixel))
        _gather_patch(k, windows, pixel, task.group, patches[number - task.start])

    block = Block(task.count, row_numbers.load, task.panels, task.group * out_channels, out_channels)
    patches = patches.restrided((task.count, windows.taps * windows.channels), patches.strides)
    pixels = conversion.operands(patches, task.count, task.group)
    multiply_block(k, gemm, block, conversion, weights[task.group], out, from_matrix(pixels))


def _gather_patch(k: Builder, windows: Windows, pixel: list[Value], group: Value, patch: View) -> None:
    offset, is_interior, corner = windows.locate(pixel, group)
    channels = windows.channels
    with k.when(is_interior), k.loop(0, windows.taps, windows.run) as tap:
        _copy_run(k, windows.under(offset, tap), patch.shifted(tap * channels), windows.run * channels)
    with k.when(~is_interior), k.loop(windows.taps) as tap:
        _copy_run(k, windows.under_or_padding(offset, corner, tap), patch.shifted(tap * channels), channels)


def copied_lanes(target: Target, dtype: np.dtype) -> int:
    """How many elements one step of a copy moves. Without masks for bytes, a run's end goes one byte at a time."""
    return 4 if dtype.itemsize == 1 and not target.cheap_masks else target.lanes(dtype)


def _copy_run(k: Builder, source: View, destination: View, length: Value) -> None:
    lanes = copied_lanes(k.target, source.dtype)
    # The last vector may spill past the run. The next run, or the row's spare end, takes that.
    with k.loop(0, length, lanes) as c:
        destination.store(c, value=source.vector(c, count=length - c, lanes=lanes))
