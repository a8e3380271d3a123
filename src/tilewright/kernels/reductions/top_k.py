"""The best elements of each row. A heap holds the best so far, and whole vectors that cannot enter it are skipped."""

import numpy as np

from tilewright.jit import INT64, Builder, Value
from tilewright.kernels.loops import share
from tilewright.kernels.reductions.heap import Heap, HeapEntry, sort_key
from tilewright.kernels.reductions.long_rows import Piece


def top_k_steps(length: int, wanted: int) -> int:
    """The steps of one row: one to order each parent in the heap, test each later element, and take each result."""
    return wanted // 2 + length


def top_k(k: Builder, dtype: np.dtype, largest: bool, is_cut: bool) -> None:
    """values[row, :] and positions[row, :] are the best of x[row, :], best first. A task takes `each` rows."""
    x = k.tensor("x", dtype, 2)
    values = k.tensor("values", dtype, 2)
    positions = k.tensor("positions", INT64, 2)
    piece = k.record("piece", Piece, is_cut)
    heap_of = piece.state("heap", INT64, 2)
    each = k.size("each")
    length = k.index(x.shape[1])
    wanted = k.index(values.shape[1])
    lanes = k.target.lanes(dtype)
    parents = wanted // 2

    def key_of(elements: Value) -> Value:
        return sort_key(k, elements) if largest else ~sort_key(k, elements)

    with k.loop(*share(k, k.task, each, x.shape[0])) as row:
        heap = Heap(k, heap_of(row), best_at_root=False)
        with k.when(piece.is_first), k.loop(wanted) as position:
            heap.store(position, HeapEntry(key_of(x.load(row, position)), position))
        heap.build(wanted, piece.share(0, parents))

        # An element that only equals the worst one stays out, because it comes later.
        first, stop = (wanted + step for step in piece.share(parents, length - wanted))
        with k.loop(first, stop, lanes) as start:
            keys = key_of(x.vector(row, start, count=stop - start))
            has_better = ~k.all(keys <= heap.load(0).key.astype(keys.dtype))
            with k.when(has_better), k.loop(start, k.minimum(start + lanes, stop)) as position:
                key = key_of(x.load(row, position)).astype(INT64)
                with k.when(key > heap.load(0).key):
                    heap.replace_root(HeapEntry(key, position), wanted)

        with k.loop(*piece.share(parents + length - wanted, wanted)) as taken:
            size = wanted - taken
            position = heap.pop(size).position
            positions.store(row, size - 1, value=position)
            values.store(row, size - 1, value=x.load(row, position))
