"""Seeded sparse tensors, and the peak memory of a call on one."""

import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright import sparse
from tilewright.runtime import workspace

COO_SHAPE = (1000, 1000, 1000)
ENTRIES_PER_ROW = 10
BAND = 100
"""How far from the diagonal a banded matrix's entries lie."""


def matrix(pattern: str, entries: int) -> sparse.CsrTensor:
    """A square matrix with int32 indices and float32 values, sorted. Its few repeated entries are kept."""
    rng = np.random.default_rng(0)
    size = max(1, entries // ENTRIES_PER_ROW)
    indices = rng.integers(0, size, (2, entries), np.int32)
    if pattern == "power-law":
        # Degrees have a tail of exponent 2.5, as in web and social graphs, and the hubs come first on both axes.
        indices = (rng.random((2, entries)) ** 3 * size).astype(np.int32)
    if pattern == "banded":
        indices[1] = np.clip(indices[0] + rng.integers(-BAND, BAND + 1, entries, np.int32), 0, size - 1)
    return sparse.coo(indices, rng.random(entries, np.float32), (size, size)).to_csr()


def cube(entries: int) -> sparse.CooTensor:
    """A uniform tensor with int64 indices, which torch needs, and float32 values, sorted and without repeats."""
    rng = np.random.default_rng(0)
    keys = np.sort(rng.integers(0, np.prod(COO_SHAPE) - entries, entries)) + np.arange(entries)
    return sparse.coo(np.unravel_index(keys, COO_SHAPE), rng.random(entries, np.float32), COO_SHAPE)


def arrays(x: Any) -> list[np.ndarray]:
    return [array for array in vars(x).values() if isinstance(array, np.ndarray)]


def peak_memory(run: Callable[[], Any]) -> float:
    """The most bytes that a call holds at once, over its result's."""
    # tracemalloc sees NumPy's memory but not a mapping of our own, so for this call scratch comes from NumPy too.
    mapped = workspace.allocate_lasting
    workspace.allocate_lasting = workspace.allocate
    tracemalloc.start()
    try:
        result = run()
        return tracemalloc.get_traced_memory()[1] / sum(array.nbytes for array in arrays(result))
    finally:
        tracemalloc.stop()
        workspace.allocate_lasting = mapped
