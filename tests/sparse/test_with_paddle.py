"""The transpose and its gradient agree with Paddle's."""

import itertools

import numpy as np
import pytest

from tests.sparse.naive import assert_is_transpose, assert_same, dense_of, in_format, random_coo
from tilewright import UnsupportedError, sparse

paddle = pytest.importorskip("paddle", reason="needs Paddle: pip install paddlepaddle")

CASES = [
    *(
        (format, shape, perm)
        for format in ("coo", "csr")
        for shape in [(2, 5), (6, 2, 3)]
        for perm in itertools.permutations(range(len(shape)))
    ),
    ("coo", (8, 3, 4, 4, 5, 3), (5, 3, 4, 1, 0, 2)),
]


@pytest.mark.parametrize(("format", "shape", "perm"), CASES, ids=str)
def test_forward_and_backward_agree(format, shape, perm):
    x = in_format(random_coo(shape, np.prod(shape) // 2), format).coalesce()
    leaf = x.to_paddle()
    leaf.stop_gradient = False
    theirs = paddle.sparse.transpose(leaf, list(perm))
    ours = sparse.transpose(x, perm)
    np.testing.assert_array_equal(theirs.to_dense().numpy(), dense_of(ours))

    dy = ours.with_values(np.random.default_rng(0).standard_normal(ours.nnz, np.float32))
    theirs.backward(dy.to_paddle())
    np.testing.assert_array_equal(leaf.grad.to_dense().numpy(), dense_of(sparse.transpose_grad(dy, perm)))


@pytest.mark.parametrize(("format", "shape", "perm"), CASES, ids=str)
@pytest.mark.parametrize("entries", [0, 2, 30])
def test_a_paddle_tensor_comes_back_as_one(format, shape, perm, entries):
    x = in_format(random_coo(shape, entries), format)
    result = sparse.transpose(x.to_paddle(), perm)
    assert isinstance(result, paddle.Tensor)
    assert_is_transpose(sparse.convert(result), x, perm)


def test_what_paddle_left_unsorted_is_sorted():
    x = random_coo((5, 6), 20).coalesce()
    unsorted = paddle.sparse.transpose(x.to_paddle().coalesce(), [1, 0])
    assert_same(sparse.convert(sparse.transpose(unsorted, (0, 1))), x.T)


@pytest.mark.parametrize("format", ["coo", "csr"])
@pytest.mark.parametrize("dtype", ["f2", "f8", "u1", "i2", "i4", "i8", "c8", "c16"])
def test_a_round_trip_keeps_the_type(dtype, format):
    x = in_format(random_coo((4, 5), 30, index=np.int32, dtype=dtype), format)
    assert_same(sparse.convert(x.to_paddle()), x)


def test_dense_axes():
    x = random_coo((4, 5, 2, 3), 9, dense_dims=2)
    assert_is_transpose(sparse.convert(sparse.transpose(x.to_paddle(), (1, 0, 3, 2))), x, (1, 0, 3, 2))


def test_a_gradient_is_not_dropped_in_silence():
    leaf = random_coo((2, 3), 2).to_paddle()
    leaf.stop_gradient = False
    with pytest.raises(UnsupportedError, match="no_grad"):
        sparse.transpose(leaf)
    with paddle.no_grad():
        assert sparse.transpose(leaf).shape == [3, 2]


def test_the_crows_of_a_matrix_without_entries_are_not_trusted():
    spoilt = paddle.sparse.sparse_csr_tensor([0, 7, 0], np.zeros(0, np.int64), np.zeros(0, np.float32), [2, 5])
    for x in (spoilt, paddle.zeros([2, 5]).to_sparse_csr()):
        assert sparse.transpose(x).crows().numpy().tolist() == [0] * 6
