"""The transpose and its gradient equal NumPy's, for every format, permutation and type."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sparse.naive import arrays_of, as_csr, assert_is_transpose, dense_of, in_format, indices_of, random_coo
from tilewright import InvalidArgumentError, UnsupportedError, sparse

CASES = [
    *(
        (format, shape, perm)
        for format in ("coo", "csr")
        for shape in [(2, 5), (6, 2, 3), (0, 3), (3, 0), (0, 2, 3), (2, 0, 3), (2, 3, 0)]
        for perm in itertools.permutations(range(len(shape)))
    ),
    ("coo", (8, 3, 4, 4, 5, 3), (5, 3, 4, 1, 0, 2)),
    ("coo", (2, 3, 2, 3, 2, 2, 3, 2, 2), (8, 0, 6, 2, 4, 3, 5, 1, 7)),
    ("coo", (2, 3, 2, 2, 2, 2, 3, 2, 2, 2), (1, 2, 3, 4, 5, 6, 7, 8, 9, 0)),
    ("coo", (7,), (0,)),
    ("coo", (), ()),
]


def check_forward_and_backward(x, perm):
    result, plan = sparse.transpose(x, perm), sparse.TransposePlan(x, perm)
    assert_is_transpose(result, x, perm)
    assert_is_transpose(plan.result, x, perm)
    np.testing.assert_array_equal(result.to_dense(), dense_of(x).transpose(perm))
    assert not any(np.shares_memory(new, old) for new in arrays_of(result) for old in arrays_of(x))
    np.testing.assert_array_equal(plan.forward(2 * x.values), 2 * result.values)

    upstream = np.random.default_rng(1).standard_normal(result.shape).astype(x.dtype)
    gradient = upstream.transpose(np.argsort(perm).tolist())
    mask = dense_of(x.with_values(np.ones_like(x.values))) > 0
    unique = result.coalesce()
    dy = unique.with_values(at_entries(upstream, unique))
    np.testing.assert_array_equal(dense_of(sparse.transpose_grad(dy, perm)), gradient * mask)
    np.testing.assert_array_equal(plan.backward(at_entries(upstream, result)), at_entries(gradient, x))
    if upstream.shape != result.values.shape:
        np.testing.assert_array_equal(plan.backward(upstream), at_entries(gradient, x))


def at_entries(dense, x):
    return np.array([dense[tuple(index)] for index in indices_of(x).T], x.dtype).reshape(x.values.shape)


@pytest.mark.parametrize(("format", "shape", "perm"), CASES, ids=str)
def test_forward_and_backward_equal_the_dense_result(format, shape, perm):
    for entries, is_sorted in [(0, True), (3, False), (60, False), (60, True)]:
        check_forward_and_backward(in_format(random_coo(shape, entries, is_sorted=is_sorted), format), perm)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_tensor_under_any_permutation(data):
    format = data.draw(st.sampled_from(["coo", "csr"]))
    rank = data.draw(st.integers(2, 3) if format == "csr" else st.integers(0, 4))
    dense_dims = data.draw(st.integers(0, 2 * (format == "coo")))
    shape = tuple(data.draw(st.integers(0, 6)) for _ in range(rank + dense_dims))
    perm = (*data.draw(st.permutations(range(rank))), *data.draw(st.permutations(range(rank, len(shape)))))
    entries, seed, is_sorted = data.draw(st.tuples(st.integers(0, 80), st.integers(0, 99), st.booleans()))
    index = data.draw(st.sampled_from([np.int32, np.int64]))
    x = random_coo(shape, entries, seed, index, dense_dims=dense_dims, is_sorted=is_sorted)
    check_forward_and_backward(in_format(x, format), perm)


@pytest.mark.parametrize(
    "dtype", [bool, "i1", "f2", ml_dtypes.bfloat16, "f4", "u8", "f8", "c8", "c16", np.longdouble], ids=str
)
@pytest.mark.parametrize("format", ["coo", "csr"])
def test_values_move_bit_for_bit(format, dtype):
    x = in_format(random_coo((30, 40), 500), format)
    bits = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, 500 * np.dtype(dtype).itemsize, np.uint8)
    x = x.with_values(bits.view(dtype))
    order = np.lexsort(indices_of(x))
    assert x.T.values.tobytes() == bits.reshape(500, -1)[order].tobytes()


def test_coo_comes_out_sorted():
    result = sparse.coo([[0, 1], [1, 0]], [1, 2], (2, 2)).T
    assert (result.indices.tolist(), result.values.tolist()) == ([[0, 1], [1, 0]], [2, 1])


def test_read_only_csr_with_unsorted_and_repeated_columns():
    arrays = [np.array(numbers) for numbers in ([0, 3, 4], [2, 0, 2, 1], [1, 2, 4, 8])]
    for array in arrays:
        array.flags.writeable = False
    x = sparse.csr(*arrays, (2, 3))
    assert x.T.to_dense().tolist() == [[2, 0], [0, 8], [5, 0]]
    assert [array.tolist() for array in arrays_of(x)] == [[0, 3, 4], [2, 0, 2, 1], [1, 2, 4, 8]]
    assert all(array.flags.writeable for array in arrays_of(x.T))


def test_int32_corners_do_not_overflow():
    x = sparse.coo(np.array([[0, 0, 99999, 99999], [0, 99999, 0, 99999]], np.int32), [1, 2, 3, 4], (100000, 100000))
    assert x.T.indices.dtype == np.int32
    assert_is_transpose(x.T, x, (1, 0))


def test_batches_may_differ_in_their_entries():
    x = sparse.from_dense([[[1, 2], [0, 0]], [[3, 4], [0, 0]]], "csr")
    assert sparse.transpose(x, (1, 0, 2)).crows.tolist() == [0, 2, 4, 0, 0, 0]


def test_the_gradient_of_the_values_is_in_the_order_of_the_input():
    plan = sparse.TransposePlan(sparse.coo([[0, 1], [1, 0], [2, 3]], [1.0, 1.0], (2, 3, 4)), (1, 2, 0))
    assert plan.backward(np.arange(24).reshape(3, 4, 2)).tolist() == [12, 7]


def test_a_plan_is_unharmed_by_later_changes_to_its_tensor():
    x = sparse.coo([[0, 1], [1, 0]], [1, 2], (2, 2))
    plan = sparse.TransposePlan(x, (1, 0))
    x.indices[:] = 0
    assert plan.forward([3, 4]).tolist() == [4, 3]
    assert plan.backward([[0, 5], [6, 0]]).tolist() == [6, 5]


def test_a_plan_refuses_arrays_of_another_shape():
    plan = sparse.TransposePlan(random_coo((3, 4), 5), None)
    with pytest.raises(InvalidArgumentError, match=r"\(6,\).*\(5,\)"):
        plan.forward(np.zeros(6))
    with pytest.raises(InvalidArgumentError, match=r"\(3, 4\).*\(5,\).*\(4, 3\)"):
        plan.backward(np.zeros((3, 4)))


def test_negative_axes_and_none():
    x = random_coo((3, 4, 5), 20)
    assert_is_transpose(sparse.transpose(x, np.array([-1, 0, -2])), x, (2, 0, 1))
    assert_is_transpose(sparse.transpose(x), x, (2, 1, 0))
    assert_is_transpose(sparse.transpose_grad(x, None), x, (2, 1, 0))


@pytest.mark.parametrize("perm", [(0, 0, 1), (2, -1, 0), (1, 0), (0, 1, 2, 3), (0, 1, -4), (0.0, 1, 2), 1, "012"])
@pytest.mark.parametrize("function", [sparse.transpose, sparse.transpose_grad, sparse.TransposePlan])
def test_a_bad_permutation_is_refused(function, perm):
    with pytest.raises(InvalidArgumentError, match="perm is"):
        function(random_coo((2, 3, 4), 5), perm)


def test_mixing_sparse_and_dense_axes_is_refused_with_a_way_round_that_works():
    x = random_coo((3, 4, 2), 9, dense_dims=1)
    with pytest.raises(UnsupportedError, match=r"x\.to_coo\(sparse_dims=3\)"):
        sparse.transpose(x, (2, 0, 1))
    result = sparse.transpose(x.to_coo(sparse_dims=3), (2, 0, 1))
    np.testing.assert_array_equal(dense_of(result), dense_of(x).transpose(2, 0, 1))


def test_without_the_sort_coo_keeps_its_order_and_csr_is_still_sorted():
    x = random_coo((5, 6), 20)
    result = sparse.transpose(x, sort=False)
    np.testing.assert_array_equal(result.indices, x.indices[::-1])
    np.testing.assert_array_equal(result.values, x.values)
    assert not any(np.shares_memory(new, old) for new in arrays_of(result) for old in arrays_of(x))
    assert_is_transpose(sparse.transpose(as_csr(x), sort=False), as_csr(x), (1, 0))


def test_a_dense_array_and_a_bad_thread_count_are_refused():
    with pytest.raises(InvalidArgumentError, match="ndarray.*from_dense"):
        sparse.transpose(np.eye(2))
    with pytest.raises(InvalidArgumentError, match="threads is 0"):
        sparse.transpose(random_coo((2, 2), 2), threads=0)


def test_errors_of_the_gradient_speak_of_what_the_caller_gave():
    with pytest.raises(UnsupportedError, match=r"perm \(1, 2, 0\) mixes"):
        sparse.transpose_grad(random_coo((2, 3, 4), 2, dense_dims=2), (1, 2, 0))
    x = random_coo((2, 3), 2)
    with pytest.raises(InvalidArgumentError, match="gradient is a sparse CooTensor, but must be a dense array"):
        sparse.TransposePlan(x).backward(x.T)
