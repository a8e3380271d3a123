"""Constructors name what is wrong, and conversions between formats keep the tensor."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.sparse.naive import as_csr, assert_is_transpose, assert_same, dense_of, in_format, indices_of, random_coo
from tilewright import InvalidArgumentError, sparse
from tilewright.errors import OutOfMemoryError


@pytest.mark.parametrize(
    ("indices", "values", "shape", "message"),
    [
        ([[0, 1, 9], [0, 3, 0]], [1, 2, 3], (2, 3), "Entry 1 has the index 3 on axis 1, whose size is 3"),
        ([[0, -1]], [1, 2], (2,), "Entry 1 has the index -1"),
        (np.array([[-1]], np.int32), [1], (2**40,), "Entry 0 has the index -1"),
        (np.array([[2**63]], np.uint64), [1], (2,), rf"indices\[0, 0\] is {2**63},"),
        ([[0]], [1], (0,), "whose size is 0"),
        ([[0.0]], [1], (2,), "indices has dtype float64"),
        ([0, 1], [1, 2], (2,), r"\(sparse dims, entries\)"),
        ([[0, 1], [0]], [1, 2], (2, 2), "indices cannot be read"),
        ([[0, 1]] * 3, [1, 2], (2, 2), "only 2 axes"),
        ([[0, 1]], [1], (2,), r"values has shape \(1,\).*need \(2,\)"),
        ([[0]], [[1, 2]], (2, 3), r"need \(1, 3\)"),
        ([[0]], ["a"], (2,), "values has dtype <U1"),
        ([[0]], [1], (-2,), "shape is"),
        ([[0]], [1], (2**63,), "shape is"),
        ([[0]], [1], 2, "shape is 2"),
    ],
)
def test_bad_coo_is_refused(indices, values, shape, message):
    with pytest.raises(InvalidArgumentError, match=message):
        sparse.coo(indices, values, shape)


@pytest.mark.parametrize(
    ("crows", "cols", "shape", "message"),
    [
        ([0, 2], [0, 1], (2, 2), r"crows has 2 elements.*rows \+ 1 = 3"),
        ([1, 1, 2], [0, 1], (2, 2), r"crows\[0\] is 1, but must be 0"),
        ([0, 3, 2], [0, 1], (2, 2), r"crows\[2\] is 2, but must not be less than the 3"),
        ([0, 1, 3], [0, 1], (2, 2), "crows counts 3 entries"),
        ([0, 1, 1, 2], [0, 1], (2, 1, 2), r"crows\[2\] is 1, but must be 0"),
        ([0, 2**63 - 1, 0, 2**63 - 1, 0, 4], [0, 1], (3, 1, 2), "crows counts"),
        ([], [0, 1], (0, 1, 2), "crows counts 0"),
        ([0, 1, 2], [0, 2], (2, 2), "Entry 1 has the index 2 on axis 1"),
        ([0, 1, 1], [0], (2, 2), r"values has shape \(2,\), but cols has 1"),
        ([0, 2], [0, 1], (2,), "CSR has 2 or 3 axes"),
    ],
)
def test_bad_csr_is_refused(crows, cols, shape, message):
    with pytest.raises(InvalidArgumentError, match=message):
        sparse.csr(crows, cols, [1, 2], shape)


def test_arrays_of_any_layout_are_taken():
    x = random_coo((5, 6), 20)
    strided = np.repeat(x.values, 2)[::2]
    for indices, values in [(np.asfortranarray(x.indices), strided), (x.indices.astype(">u2"), strided.astype(">f4"))]:
        assert_is_transpose(sparse.coo(indices, values, x.shape).T, x, (1, 0))
    assert sparse.coo([[], []], [], (2, 3)).T.shape == (3, 2)
    assert sparse.csr(np.array([0, 1], np.int32), np.array([0], np.int64), [1], (1, 1)).T.crows.dtype == np.int64


@pytest.mark.parametrize("format", ["coo", "csr"])
@pytest.mark.parametrize("shape", [(5, 7), (3, 4, 5), (0, 4), (2, 0, 3)], ids=str)
def test_conversions_keep_the_tensor(shape, format):
    x = in_format(random_coo(shape, 50), format)
    dense = dense_of(x)
    for y in (x.to_coo(), x.to_csr(), x.coalesce(), sparse.from_dense(dense, format), pickle.loads(pickle.dumps(x))):
        np.testing.assert_array_equal(dense_of(y), dense)
        np.testing.assert_array_equal(y.to_dense(), dense)
    assert x.to_coo().nnz == x.to_csr().nnz == x.nnz
    assert type(x.coalesce()) is type(x)
    np.testing.assert_array_equal(indices_of(x.coalesce()), np.unique(indices_of(x), axis=1))


@pytest.mark.parametrize(("format", "index"), [("coo", np.int64), ("csr", np.int32)])
@pytest.mark.parametrize("dtype", [np.float64, np.int16])
def test_to_dense_adds_repeats_and_names_an_edited_index(target, format, index, dtype):
    x = in_format(random_coo((3, 4, 5), 90, index=index, dtype=dtype), format)
    np.testing.assert_array_equal(x.to_dense(), dense_of(x), strict=True)
    (x.cols if format == "csr" else x.indices[2])[7] = 5
    with pytest.raises(InvalidArgumentError, match="Entry 7 has the index 5 on axis 2"):
        x.to_dense()


def test_from_dense_keeps_nan_and_takes_a_scalar():
    assert_same(sparse.from_dense([0, np.nan, 2]), sparse.coo([[1, 2]], [np.nan, 2], (3,)))
    assert sparse.from_dense(3).to_dense() == 3


def test_repeats_add_up_in_their_own_type():
    assert_same(sparse.coo([[1, 1]], [True, True], (2,)).coalesce(), sparse.coo([[1]], [True], (2,)))
    assert sparse.coo([[1, 1]], np.int8([3, -3]), (2,)).coalesce().values.tobytes() == b"\0"


def test_dense_axes_become_sparse_for_csr():
    x = random_coo((3, 4, 2), 6, dense_dims=2)
    np.testing.assert_array_equal(dense_of(x.to_csr()), dense_of(x))


def test_impossible_conversions_say_why():
    with pytest.raises(InvalidArgumentError, match="CSR has 2 or 3 axes"):
        random_coo((2,) * 4, 3).to_csr()
    with pytest.raises(InvalidArgumentError, match="'csc'"):
        sparse.from_dense([[1]], "csc")
    with pytest.raises(InvalidArgumentError, match="sparse_dims is 1"):
        as_csr(random_coo((2, 2), 3)).to_coo(1)
    with pytest.raises(OutOfMemoryError, match="dense float32 array"):
        random_coo((2**40, 2**40), 3).to_dense()


def test_no_peer_is_imported():
    code = """
import sys
from tilewright import sparse
sparse.from_dense([[0, 1], [2, 0]]).T
print([name for name in ("scipy", "torch", "paddle", "cupy") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
