"""Transposes a CSR matrix in one counting sort, straight into the result."""

from typing import NamedTuple

import numpy as np

from tilewright.kernels.sparse.matrix import add_up_columns, count_columns, scatter_rows, transpose_matrix
from tilewright.sparse import native, schedule

# Unused counters between two chunks' counters keep two threads off one cache line.
_SPARE_COUNTERS = 32


class Matrix(NamedTuple):
    """A CSR matrix as the kernels take it: `crows` and `cols` have one type, and the values are unsigned integers."""

    crows: np.ndarray
    cols: np.ndarray
    values: np.ndarray


def transpose(x: Matrix, out: Matrix, threads: int) -> None:
    entries = len(x.cols)
    options = (x.cols.dtype, x.values.dtype)
    if entries > schedule.ONE_TASK_SIZE:
        # Each chunk has counters of its own, which together must not outgrow the entries.
        chunks = min(native.chunks_for(entries, threads), entries // max(1, len(out.crows) - 1))
        if chunks > 1:
            return _transpose_in_chunks(x, out, options, min(threads, chunks), chunks)
    native.call(transpose_matrix, options, *x, *out)


def _transpose_in_chunks(x: Matrix, out: Matrix, options: tuple[np.dtype, ...], threads: int, chunks: int) -> None:
    dtype = x.cols.dtype
    # Each chunk gets about as many entries. The search is kept in range, since the crows have not been checked yet.
    starts = np.array([len(x.cols) * chunk // chunks for chunk in range(1, chunks)], dtype)
    first_rows = np.array([0, *sorted(x.crows[:-1].searchsorted(starts).tolist()), len(x.crows) - 1], np.int64)
    counters = native.empty(((chunks - 1) * (len(out.crows) + _SPARE_COUNTERS),), dtype)
    arrays = x._asdict() | {f"out_{name}": array for name, array in out._asdict().items()}
    calls = native.Calls(threads)
    for stage, tasks in ((count_columns, chunks), (add_up_columns, 1), (scatter_rows, chunks)):
        calls.add(stage, options, tasks, first_rows=first_rows, counters=counters, **arrays)
    calls.run()
