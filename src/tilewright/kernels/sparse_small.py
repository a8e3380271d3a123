"""The whole transpose of a small CSR matrix as one task: count, add up, scatter."""

import numpy as np

from tilewright.jit import INT64, Builder, Status, Value
from tilewright.kernels.sparse_scatter import clear, post_increment, running_sum


def transpose_matrix(k: Builder, index: np.dtype, payload: np.dtype) -> None:
    """out_crows[c + 1] first counts column c, and then is its cursor, which stops where the result's row c ends."""
    crows, cols, values = k.tensor("crows", index, 1), k.tensor("cols", index, 1), k.tensor("values", payload, 1)
    out_crows, out_cols = k.tensor("out_crows", index, 1), k.tensor("out_cols", index, 1)
    out_values = k.tensor("out_values", payload, 1)
    entries, columns, cursors = cols.shape[0], k.index(out_crows.shape[0] - 1), out_crows.moved(1)

    def column_at(position: Value) -> Value:
        column = cols.load(position).astype(INT64)
        k.fail_if(~column.within(columns), Status.BAD_INDEX)
        return column

    def scatter(row: Value, positions: list[Value]) -> None:
        found = [(column_at(position), values.load(position)) for position in positions]
        places = [post_increment(cursors, column) for column, _ in found]
        for place, (_, value) in zip(places, found):
            # Another thread may have changed the indices since they were counted.
            k.fail_if(~place.within(entries), Status.BAD_INDEX)
            out_values.store(place, value=value)
            out_cols.store(place, value=row.astype(index))

    clear(k, out_crows, columns + 1)
    with k.loop(entries) as position:
        post_increment(cursors, column_at(position))
    running_sum(k, cursors, columns)

    start = k.variable(0)
    with k.loop(crows.shape[0] - 1) as row:
        end = crows.load(row + 1).astype(INT64)
        k.fail_if((end < start.value) | (end > entries), Status.BAD_INDEX)
        # Advancing two cursors before either entry is stored made a banded matrix 20% faster on one Zen 3 thread.
        with k.loop(start.value, end - 1, 2) as position:
            scatter(row, [position, position + 1])
        with k.when(((end - start.value) & 1) > 0):
            scatter(row, [end - 1])
        start.value = end
    k.fail_if(start.value < entries, Status.BAD_INDEX)
