"""Random sparse tensors, and what their transposes should be, by plain NumPy."""

import numpy as np

from tilewright import sparse


def random_coo(shape, entries, seed=0, index=np.int64, dtype=np.float32, dense_dims=0, is_sorted=False):
    """Entries in any order, with repeats. The values are small whole numbers, so their sums are exact."""
    rng, sizes = np.random.default_rng(seed), shape[: len(shape) - dense_dims]
    entries = entries if all(sizes) else 0
    indices = np.array([rng.integers(0, max(1, size), entries) for size in sizes], index).reshape(len(sizes), entries)
    if is_sorted and sizes:
        indices = indices[:, np.lexsort(indices[::-1])]
    return sparse.coo(indices, rng.integers(-999, 1000, (entries, *shape[len(sizes) :])).astype(dtype), shape)


def as_csr(x):
    """The entries of a COO tensor, row by row. The columns of a row keep their order."""
    order = np.lexsort(x.indices[-2::-1])
    counts = np.zeros((*x.shape[:-2], x.shape[-2] + 1), x.indices.dtype)
    np.add.at(counts, (*x.indices[:-2], x.indices[-2] + 1), 1)
    return sparse.csr(counts.cumsum(-1, counts.dtype).ravel(), x.indices[-1, order], x.values[order], x.shape)


def in_format(x, format):
    return x if format == "coo" else as_csr(x)


def indices_of(x):
    if isinstance(x, sparse.CooTensor):
        return x.indices
    lengths = np.diff(x.crows.reshape(*x.shape[:-2], x.shape[-2] + 1))
    rows = np.repeat(np.indices(lengths.shape).reshape(lengths.ndim, -1), lengths.ravel(), axis=1)
    return np.concatenate([rows, x.cols[None]])


def dense_of(x):
    dense = np.zeros(x.shape, x.values.dtype)
    for index, value in zip(indices_of(x).T, x.values):
        dense[tuple(index)] += value
    return dense


def assert_is_transpose(result, x, perm):
    """The same entries, bit for bit, in stable row-major order."""
    given = indices_of(x)
    indices = given[list(perm[: len(given)])]
    order = np.lexsort(indices[::-1]) if len(given) else np.arange(x.nnz)
    values = x.values[order].transpose(0, *(axis - len(given) + 1 for axis in perm[len(given) :]))
    assert type(result) is type(x)
    assert result.shape == tuple(x.shape[axis] for axis in perm)
    np.testing.assert_array_equal(indices_of(result), indices[:, order])
    assert (result.values.dtype, result.values.shape) == (values.dtype, values.shape)
    assert result.values.tobytes() == values.tobytes()
    # Its constructor accepts it.
    type(result)(**vars(result))


def assert_same(found, expected):
    assert (type(found), found.shape, found.dtype) == (type(expected), expected.shape, expected.dtype)
    np.testing.assert_array_equal(indices_of(found), indices_of(expected))
    np.testing.assert_array_equal(found.values, expected.values)


def arrays_of(x):
    return [array for array in vars(x).values() if isinstance(array, np.ndarray)]
