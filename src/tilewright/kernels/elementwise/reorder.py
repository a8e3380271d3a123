"""Copies between two layouts whose innermost axes differ, such as NCHW and NHWC."""

import numpy as np

from tilewright.jit import Builder, Effort, Value
from tilewright.kernels.loops import pieces, share, walk, whole_and_ragged

BLOCK_ROWS = 256
BLOCK_COLUMNS = 64
"""The block that one unit of work moves. Each row of the result gets a run long enough for the CPU to prefetch."""


def transpose_registers(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors. Interleaving its two halves, log2(lanes) times over, does that."""
    half = len(rows) // 2
    low = [lane // 2 + lane % 2 * len(rows) for lane in range(len(rows))]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(order, rows[i + half]) for i in range(half) for order in (low, high)]
    return rows


def reorder(k: Builder, dtype: np.dtype, rank: int) -> None:
    """out[..., column, row] = x[..., row, column]. A task takes `blocks` units."""
    k.effort = Effort.LIGHT
    x = k.tensor("x", dtype, rank)
    out = k.tensor("out", dtype, rank)
    blocks = k.size("blocks")
    total_blocks = k.size("total_blocks")
    *outer, rows, columns = x.shape
    lanes = k.target.vector_bytes // max(4, dtype.itemsize)

    # Rows of the result that lie a power of two apart share a set of the cache, so they are not written side by side.
    strip = k.local(dtype, lanes, BLOCK_ROWS + lanes)

    grid = (*outer, pieces(rows, BLOCK_ROWS), pieces(columns, BLOCK_COLUMNS))
    with walk(k, *share(k, k.task, blocks, total_blocks), grid) as ((*index, row_block, column_block), _):
        first, stop = share(k, row_block, k.index(BLOCK_ROWS), rows)
        source = x[tuple(index)].shifted(first)
        destination = out[tuple(index)]
        length = stop - first
        left, right = share(k, column_block, k.index(BLOCK_COLUMNS), columns)
        # Every rank shares this subroutine.
        with k.subroutine(), k.loop(left, right, lanes) as column:
            with k.loop(0, length, lanes) as row:
                square = [
                    source.vector(k.minimum(row + step, length - 1), column, count=columns - column, lanes=lanes)
                    for step in range(lanes)
                ]
                for step, line in enumerate(transpose_registers(square)):
                    destination.prefetch(column + step, first + row)
                    strip.store(step, row, value=line)
            with k.loop(k.minimum(columns - column, lanes)) as position:
                for strip_loop in whole_and_ragged(k, length, lanes):
                    with strip_loop as (row, count):
                        line = strip.vector(position, row, lanes=lanes)
                        destination.store(column + position, first + row, value=line, count=count)
