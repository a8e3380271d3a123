"""Copies between two layouts whose innermost axes differ, such as NCHW and NHWC."""

import numpy as np

from tilewright.jit import Builder, Value
from tilewright.kernels.loops import pieces, share, walk

BLOCK = 64
"""The side of the square that one unit of work moves: in float32, 16 kB read and 16 kB written, which L1 holds."""


def transpose_registers(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors. Interleaving its two halves, log2(lanes) times over, does that."""
    half = len(rows) // 2
    low = [lane // 2 + lane % 2 * len(rows) for lane in range(len(rows))]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(order, rows[i + half]) for i in range(half) for order in (low, high)]
    return rows


def reorder(k: Builder, dtype: np.dtype, rank: int) -> None:
    """out[..., column, row] = x[..., row, column]. A task takes `blocks` squares."""
    x, out = k.tensor("x", dtype, rank), k.tensor("out", dtype, rank)
    blocks, total_blocks = k.size("blocks"), k.size("total_blocks")
    *outer, rows, columns = x.shape
    lanes = k.target.vector_bytes // max(4, dtype.itemsize)

    grid = (*outer, pieces(rows, BLOCK), pieces(columns, BLOCK))
    with walk(k, *share(k, k.task, blocks, total_blocks), grid) as ((*index, row_block, column_block), _):
        source, destination = x[tuple(index)], out[tuple(index)]
        with (
            k.loop(*share(k, column_block, k.index(BLOCK), columns), lanes) as column,
            k.loop(*share(k, row_block, k.index(BLOCK), rows), lanes) as row,
        ):
            square = [
                source.vector(k.minimum(row + step, rows - 1), column, count=columns - column, lanes=lanes)
                for step in range(lanes)
            ]
            for step, line in enumerate(transpose_registers(square)):
                with k.when(column + step < columns):
                    destination.store(column + step, row, value=line, count=rows - row)
