"""Turns what a caller gives into the arrays, shapes and permutations of sparse tensors, or names what is wrong."""

import operator
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.support.arrays import as_array

INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


def as_shape(shape: Any) -> tuple[int, ...]:
    sizes = _integers(shape, "shape")
    if not all(0 <= size <= INT64_MAX for size in sizes):
        raise InvalidArgumentError(f"shape is {sizes}, but each size must be from 0 to 2**63 - 1.")
    return sizes


def as_permutation(perm: Any, rank: int, sparse_dims: int | None = None) -> tuple[int, ...]:
    """`perm` without negative axes. None reverses the axes."""
    if perm is None:
        return _checked_permutation(None, rank, sparse_dims)
    is_plain = type(perm) in (tuple, list) and set(map(type, perm)) == {int}
    return _checked_permutation(tuple(perm) if is_plain else _integers(perm, "perm"), rank, sparse_dims)


@lru_cache(maxsize=256)
def _checked_permutation(perm: tuple[int, ...] | None, rank: int, sparse_dims: int | None) -> tuple[int, ...]:
    """It is cached, because it takes as long as the sort of a few hundred entries."""
    given = tuple(reversed(range(rank))) if perm is None else perm
    axes = tuple(axis + rank if axis < 0 else axis for axis in given)
    if sorted(axes) != list(range(rank)):
        raise InvalidArgumentError(f"perm is {given}, but must name each of the tensor's {rank} axes exactly once.")
    if sparse_dims is not None and any(axis >= sparse_dims for axis in axes[:sparse_dims]):
        raise UnsupportedError(
            f"perm {given} mixes the sparse axes, which are the first {sparse_dims}, with the dense ones. Make every"
            f" axis sparse first: x.to_coo(sparse_dims={rank}), or sparse.convert(x).to_coo(sparse_dims={rank})."
        )
    return axes


def inverse_of(perm: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def as_values(values: Any, name: str = "values") -> np.ndarray:
    """`values` as a contiguous array of numbers."""
    array = _as_array(values, name)
    if array.dtype == object and hasattr(values, "nnz"):
        raise InvalidArgumentError(f"{name} is a sparse {type(values).__name__}, but must be a dense array.")
    if array.dtype.kind not in "biufc" and array.dtype.type.__module__ != "ml_dtypes":
        raise InvalidArgumentError(f"{name} has dtype {array.dtype}, but must hold numbers or bools.")
    return _contiguous(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))


def as_indices(indices: Any, name: str, rank: int) -> np.ndarray:
    """`indices` as a contiguous array: of int32 if that holds every number of their type, or else of int64."""
    array = _as_array(indices, name)
    if array.ndim != rank:
        wanted = "(sparse dims, entries)" if rank == 2 else "of one axis"
        raise InvalidArgumentError(f"{name} has shape {array.shape}, but must have a shape {wanted}.")
    # NumPy makes floats of an empty list.
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{name} has dtype {array.dtype}, but must hold integers of at most 64 bits.")
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and int(array.max()) > INT64_MAX:
        place = np.argwhere(array.T > INT64_MAX)[0, ::-1].tolist()
        raise InvalidArgumentError(f"{name}{place} is {array[tuple(place)]}, but must be below 2**63.")
    return _contiguous(array, INT32 if np.can_cast(array.dtype, INT32) else INT64)


def check_range(indices: np.ndarray, sizes: tuple[int, ...], first_axis: int = 0) -> None:
    """Name the first entry of `indices`, of shape (axes, entries), that lies outside `sizes`."""
    if not indices.size:
        return
    # As unsigned numbers the negative ones are the largest, so one pass finds both faults.
    unsigned = indices.view(f"u{indices.itemsize}")
    limits = [min(size, 1 << (8 * indices.itemsize - 1)) for size in sizes]
    faults = [
        (int(np.argmax(row >= limit)), axis)
        for axis, (row, limit) in enumerate(zip(unsigned, limits))
        if int(row.max()) >= limit
    ]
    if faults:
        entry, axis = min(faults)
        raise InvalidArgumentError(
            f"Entry {entry} has the index {indices[axis, entry]} on axis {first_axis + axis},"
            f" whose size is {sizes[axis]}."
        )


def check_crows(crows: np.ndarray, rows: int, entries: int) -> None:
    """Each batch's pointers must start at 0 and never fall, and the batches must add up to `entries`."""
    batches = crows.reshape(-1, rows + 1)
    bad = np.empty(batches.shape, bool)
    bad[:, 0] = batches[:, 0] != 0
    bad[:, 1:] = batches[:, 1:] < batches[:, :-1]
    if bad.any():
        place = int(bad.argmax())
        rule = f"must not be less than the {crows[place - 1]} before it" if place % (rows + 1) else "must be 0"
        raise InvalidArgumentError(f"crows[{place}] is {crows[place]}, but {rule}.")
    if (total := batches[:, -1].sum(dtype=object)) != entries:
        raise InvalidArgumentError(f"crows counts {total} entries, but cols and values have {entries}.")


def _integers(numbers: Any, name: str) -> tuple[int, ...]:
    try:
        items = list(numbers)
        if not isinstance(numbers, set | dict) and not any(isinstance(item, bool) for item in items):
            return tuple(operator.index(item) for item in items)
    except TypeError:
        pass
    raise InvalidArgumentError(f"{name} is {numbers!r}, but must be a sequence of integers.")


def _as_array(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        return as_array(value, name)
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} cannot be read as an array on the CPU: {error}") from None


def _contiguous(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    is_ready = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    # A view has a shape and a type of its own, whatever the caller does to those of the original.
    return (array if is_ready else np.require(array, dtype, ("C", "A"))).view()
