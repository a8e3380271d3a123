"""Numbers the distinct elements or slices of an array, in NumPy calls that are short enough for Ctrl-C to be seen."""

import numpy as np

from tilewright.jit import INT64
from tilewright.runtime.interruption import check_interruption

# Sorting this many positions takes under a tenth of a second.
_CHUNK = 1 << 19


def element_ranks(x: np.ndarray) -> np.ndarray:
    """For each element of a vector, how many distinct elements are smaller. All NaNs count as one, the largest."""
    # Sorting values alone is several times as fast as sorting their positions, so argsort sees only chunks.
    ordered = np.sort(x)
    is_new = np.ones(len(x), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    distinct = ordered[is_new]
    ranks = np.empty(len(x), INT64)
    for start in range(0, len(x), _CHUNK):
        check_interruption()
        chunk = x[start : start + _CHUNK]
        order = np.argsort(chunk)
        ranks[start + order] = np.searchsorted(distinct, chunk[order])
    return ranks


def row_ranks(x: np.ndarray) -> np.ndarray:
    """For each row of a matrix, how many distinct rows come before it in lexical order."""
    rows, columns = x.shape
    if columns > rows:
        # A few long rows soon differ, so comparing them is quicker than ranking each column.
        return np.unique(x, return_inverse=True, axis=0)[1].reshape(-1)
    ranks = element_ranks(x[:, 0]) if columns else np.zeros(rows, INT64)
    for column in range(1, columns):
        if ranks.max() == rows - 1:
            break
        ranks = element_ranks(ranks * rows + element_ranks(x[:, column]))
    return ranks
