"""The transpose in array operations alone, for arrays on a GPU, where the kernels cannot reach them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.sparse.checks import INT64
from tilewright.sparse.schedule import field_width, key_groups


class Operations(NamedTuple):
    """The few operations that NumPy, CuPy and torch spell differently. Arrays are made on the data's own device."""

    arange: Callable[[int], Any]
    """Counts from 0, in int64."""
    as_int64: Callable[[Any], Any]
    stable_argsort: Callable[[Any], Any]
    searchsorted: Callable[..., Any]
    """Works like `numpy.searchsorted`, with `side` as a keyword."""

    @classmethod
    def like_numpy(cls, module: Any) -> "Operations":
        return cls(
            arange=lambda count: module.arange(count, dtype=module.int64),
            as_int64=lambda array: array.astype(module.int64),
            stable_argsort=lambda keys: module.argsort(keys, kind="stable"),
            searchsorted=module.searchsorted,
        )


def row_major_order(ops: Operations, indices: Sequence[Any], sizes: Sequence[int]) -> Any:
    """The permutation that sorts entries stably. `indices` has an array for each axis, and at least one."""
    order = ops.arange(len(indices[0]))
    for group in reversed(key_groups([field_width(size, INT64) for size in sizes])):
        keys = flat_index(ops, [indices[axis][order] for axis in group], [sizes[axis] for axis in group])
        order = order[ops.stable_argsort(keys)]
    return order


def flat_index(ops: Operations, indices: Sequence[Any], sizes: Sequence[int]) -> Any:
    flat = ops.as_int64(indices[0])
    for index, size in zip(indices[1:], sizes[1:]):
        flat = flat * size + index
    return flat


def expand(ops: Operations, crows: Any, cols: Any, shape: Sequence[int]) -> list[Any]:
    """Each CSR entry's index on each axis."""
    batches = ops.as_int64(crows).reshape(math.prod(shape[:-2]), shape[-2] + 1)
    ends = batches[:, 1:] + (batches[:, -1].cumsum(0) - batches[:, -1])[:, None]
    rows = ops.searchsorted(ends.reshape(-1), ops.arange(len(cols)), side="right")
    return [rows, cols] if len(shape) == 2 else [rows // max(1, shape[1]), rows % max(1, shape[1]), cols]


def transpose_csr(
    ops: Operations, crows: Any, cols: Any, shape: Sequence[int], perm: Sequence[int]
) -> tuple[Any, Any, Any]:
    """The result's `crows`, of shape (batches, rows + 1), its `cols`, and the order of its values, all in int64."""
    given = expand(ops, crows, cols, shape)
    indices = [given[axis] for axis in perm]
    sizes = [shape[axis] for axis in perm]
    order = row_major_order(ops, indices, sizes)
    rows = flat_index(ops, indices[:-1], sizes[:-1])[order]
    boundaries = ops.arange(math.prod(sizes[:-2]))[:, None] * sizes[-2] + ops.arange(sizes[-2] + 1)
    pointers = ops.searchsorted(rows, boundaries, side="left")
    return pointers - pointers[:, :1], ops.as_int64(indices[-1][order]), order
