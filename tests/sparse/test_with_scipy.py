"""SciPy's arrays and matrices come back as the same kind. They also stand in for CuPy's, which copy their interface."""

import sys

import numpy as np
import pytest
import scipy.sparse

from tests.sparse.naive import as_csr, assert_is_transpose, assert_same, dense_of, in_format, random_coo
from tilewright import InvalidArgumentError, UnsupportedError, sparse
from tilewright.sparse import portable, schedule, with_cupy

NUMPY = portable.Operations.like_numpy(np)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_every_format_comes_back_as_itself(format, kind):
    dense = dense_of(random_coo((4, 6), 9))
    x = getattr(scipy.sparse, f"{format}_{kind}")(dense)
    np.testing.assert_array_equal(sparse.convert(x).to_dense(), dense)
    for perm in [(0, 1), (1, 0)]:
        for result in (sparse.transpose(x, perm), sparse.transpose_grad(x, perm)):
            assert type(result) is type(x)
            np.testing.assert_array_equal(result.toarray(), dense.transpose(perm))


@pytest.mark.parametrize(("name", "message"), [("indices", "Entry 1 "), ("indptr", r"crows\[[12]\]")])
@pytest.mark.parametrize("bad", [-1, 99])
def test_a_bad_index_in_scipys_arrays_is_named(name, message, bad):
    x = scipy.sparse.csr_array(np.ones((3, 4)))
    getattr(x, name)[1] = bad
    with pytest.raises(InvalidArgumentError, match=message):
        sparse.transpose(x)


@pytest.mark.parametrize("one_pass", [True, False])
@pytest.mark.parametrize(
    ("place", "bad", "message"), [(0, 1, "must be 0"), (-2, 1, "must not be less"), (-1, 13, "counts 13 entries")]
)
def test_bad_pointers_that_no_entry_leads_to_are_named(monkeypatch, one_pass, place, bad, message):
    monkeypatch.setattr(schedule, "suits_one_pass", lambda *facts: one_pass)
    x = scipy.sparse.csr_array(np.vstack([np.ones((3, 4)), np.zeros((2, 4))]))
    x.indptr[place] = bad
    with pytest.raises(InvalidArgumentError, match=message):
        sparse.transpose(x)


def test_coo_of_three_axes_is_sorted_whatever_its_flag_says():
    x = random_coo((3, 4, 5), 40)
    theirs = x.to_scipy()
    theirs.has_canonical_format = True
    assert_is_transpose(sparse.convert(sparse.transpose(theirs, (2, 0, 1))), x, (2, 0, 1))


def test_csr_of_one_axis():
    result = sparse.transpose(scipy.sparse.csr_array(np.array([0, 2, 3])))
    assert (result.format, result.toarray().tolist()) == ("csr", [0, 2, 3])


@pytest.mark.parametrize("format", ["coo", "csr"])
def test_a_round_trip_keeps_order_and_repeats(format):
    x = in_format(random_coo((4, 5), 40), format)
    assert_same(sparse.convert(x.to_scipy()), x)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (as_csr(random_coo((2, 2, 2), 3)), "no batched CSR"),
        (random_coo((2, 2), 3, dense_dims=1), "no dense axes"),
        (random_coo((2, 2), 3, dtype=np.float16), "cannot hold float16"),
    ],
)
def test_what_scipy_cannot_hold_is_refused(x, message):
    with pytest.raises(UnsupportedError, match=message):
        x.to_scipy()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    monkeypatch.delitem(sys.modules, "tilewright.sparse.with_paddle", raising=False)
    with pytest.raises(UnsupportedError, match="pip install paddlepaddle"):
        random_coo((2, 2), 3).to_paddle()


@pytest.mark.parametrize("perm", [(0, 1), (1, 0)])
@pytest.mark.parametrize("shape", [(7, 9), (0, 3)], ids=str)
@pytest.mark.parametrize("format", ["coo", "csr"])
def test_the_path_for_cupy_on_cpu_arrays(format, shape, perm):
    x = in_format(random_coo(shape, 80), format)
    assert_is_transpose(sparse.convert(with_cupy.transpose_matrix(NUMPY, x.to_scipy(), perm, sort=True)), x, perm)
    result = with_cupy.transpose_matrix(NUMPY, x.to_scipy().tocsc(), perm, sort=True)
    assert result.format == "csc"
    np.testing.assert_array_equal(result.toarray(), dense_of(x).transpose(perm))


def test_array_operations_order_a_shape_whose_product_overflows():
    x = random_coo((3, 2**62, 2**62), 50)
    np.testing.assert_array_equal(portable.row_major_order(NUMPY, x.indices, x.shape), np.lexsort(x.indices[::-1]))


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["coo", "csr"])
def test_a_cupy_matrix_stays_on_its_gpu(format):
    cupy_sparse = pytest.importorskip("cupyx.scipy.sparse", reason="needs CuPy and a GPU")
    x = in_format(random_coo((70, 90), 800, index=np.int32), format)
    theirs = getattr(cupy_sparse, f"{format}_matrix")(x.to_scipy())
    result = sparse.transpose(theirs)
    assert (type(result), result.data.device) == (type(theirs), theirs.data.device)
    assert_is_transpose(sparse.convert(result), sparse.convert(theirs), (1, 0))
