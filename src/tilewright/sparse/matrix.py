"""Transposes a CSR matrix in one counting sort, straight into the result."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import Status, compile_kernel, current_target
from tilewright.kernels.sparse.matrix import add_up_columns, count_columns, scatter_rows, transpose_matrix
from tilewright.runtime.immediate import call_now, call_on_threads
from tilewright.sparse import native, schedule

# Unused counters between two chunks' counters keep two threads off one cache line.
_SPARE_COUNTERS = 32
# No plan holds these few kernels, which would otherwise be loaded in every call.
_kernel = cache(compile_kernel)


class Matrix(NamedTuple):
    """A CSR matrix as the kernels take it: `crows` and `cols` have one type, and the values are unsigned integers."""

    crows: np.ndarray
    cols: np.ndarray
    values: np.ndarray


def transpose(x: Matrix, out: Matrix, threads: int) -> None:
    entries = len(x.cols)
    columns = len(out.crows) - 1
    # Each chunk has counters of its own, which together must not outgrow the entries.
    chunks = min(native.chunks_for(entries, threads), entries // max(1, columns))
    if chunks > 1 and entries > schedule.ONE_TASK_SIZE:
        status = _transpose_in_chunks(x, out, threads, chunks)
    else:
        target = current_target()
        status = call_now(target, _kernel(target, transpose_matrix, x.cols.dtype, x.values.dtype), *x, *out)
    if status == Status.BAD_INDEX:
        raise InvalidArgumentError("transpose: an index is out of range.")
    assert status == Status.OK, f"a transpose stopped with {status.name}"


def _transpose_in_chunks(x: Matrix, out: Matrix, threads: int, chunks: int) -> Status:
    target = current_target()
    dtype = x.cols.dtype
    # Each chunk gets about as many entries. The search is kept in range, since the crows have not been checked yet.
    starts = np.array([len(x.cols) * chunk // chunks for chunk in range(1, chunks)], dtype)
    first_rows = np.array([0, *sorted(x.crows[:-1].searchsorted(starts).tolist()), len(x.crows) - 1], np.int64)
    counters = native.empty(((chunks - 1) * (len(out.crows) + _SPARE_COUNTERS),), dtype)
    stages = ((count_columns, chunks), (add_up_columns, 1), (scatter_rows, chunks))
    calls = [(_kernel(target, stage, dtype, x.values.dtype), tasks) for stage, tasks in stages]
    return call_on_threads(target, calls, min(threads, chunks), *x, *out, first_rows, counters)
