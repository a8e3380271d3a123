"""torch's tensors come back as torch's, with gradients, through the kernels and through array operations."""

import itertools

import numpy as np
import pytest

from tests.sparse.naive import as_csr, assert_is_transpose, assert_same, dense_of, in_format, random_coo
from tilewright import InvalidArgumentError, UnsupportedError, sparse

torch = pytest.importorskip("torch")
with_torch = pytest.importorskip("tilewright.sparse.with_torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|invariant)")

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]),
]
# Half of the elements in every slice along every axis, so that torch's CSR can hold each permutation.
CHECKERBOARD = (np.indices((6, 2, 4)).sum(axis=0) % 2) * np.arange(1.0, 49).reshape(6, 2, 4)
CASES = [
    *((random_coo((6, 2, 3), 25, dtype=float), perm) for perm in itertools.permutations(range(3))),
    *((sparse.from_dense(CHECKERBOARD, "csr"), perm) for perm in itertools.permutations(range(3))),
    (sparse.from_dense(CHECKERBOARD[:, 0], "csr"), (1, 0)),
    (random_coo((3, 2, 2, 3, 2), 5, dtype=float, dense_dims=3), (1, 0, 3, 4, 2)),
    (random_coo((3, 2), 2, dtype=float, dense_dims=2), (1, 0)),
    (random_coo((3, 2), 0, dtype=float), (1, 0)),
    (as_csr(random_coo((2, 3, 2), 0, dtype=float)), (2, 0, 1)),
]
every_case = pytest.mark.parametrize(("x", "perm"), CASES, ids=str)


@every_case
@pytest.mark.parametrize("device", DEVICES)
def test_the_result_has_the_same_layout_and_device(device, x, perm):
    theirs = x.to_torch().to(device)
    for result in (sparse.transpose(theirs, perm), with_torch.transpose_on_device(theirs, perm, sort=True)):
        assert (result.layout, result.device) == (theirs.layout, theirs.device)
        assert_is_transpose(sparse.convert(result), x, perm)
        np.testing.assert_array_equal(result.to_dense().cpu(), dense_of(x).transpose(perm))


@every_case
@pytest.mark.parametrize("upstream_layout", ["dense", "sparse"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_gradient_is_the_dense_one_times_the_mask(device, upstream_layout, x, perm):
    leaf = x.to_torch().to(device).requires_grad_()
    result = sparse.transpose(leaf, perm)
    rng = np.random.default_rng(0)
    upstream = rng.standard_normal(result.shape) * (rng.random(result.shape) < 0.7)
    given = torch.tensor(upstream, device=device)
    (gradient,) = torch.autograd.grad(result, leaf, given if upstream_layout == "dense" else given.to_sparse())
    mask = dense_of(x.with_values(np.ones_like(x.values))) > 0
    assert gradient.layout == leaf.layout
    np.testing.assert_array_equal(gradient.to_dense().cpu(), upstream.transpose(np.argsort(perm)) * mask)


@pytest.mark.parametrize(("x", "perm"), [CASES[3], CASES[12], CASES[13]], ids=str)
def test_gradcheck(x, perm):
    leaf = x.coalesce().to_torch()
    leaf = (leaf.coalesce() if leaf.is_sparse else leaf).requires_grad_()
    assert torch.autograd.gradcheck(lambda t: sparse.transpose(t, perm).to_dense(masked_grad=True), leaf, masked=True)


def test_gradcheck_through_the_values_of_batched_csr():
    # gradcheck itself cannot perturb a batched CSR tensor.
    x = sparse.from_dense(CHECKERBOARD, "csr").to_torch()

    def function(values):
        tensor = torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), values, x.shape)
        return sparse.transpose(tensor, (2, 0, 1)).values()

    assert torch.autograd.gradcheck(function, x.values().clone().requires_grad_())


def test_gradcheck_through_the_values_of_repeated_entries():
    x = random_coo((3, 2, 2), 15, dtype=float)

    def function(values):
        tensor = torch.sparse_coo_tensor(torch.tensor(x.indices), values, x.shape)
        return sparse.transpose(tensor, (1, 2, 0)).coalesce().values()

    assert torch.autograd.gradcheck(function, torch.tensor(x.values, requires_grad=True))


def test_their_flag_is_not_trusted_and_ours_is_true():
    lying = torch.sparse_coo_tensor([[1, 0], [0, 1]], [1.0, 2.0], (2, 2), is_coalesced=True, check_invariants=False)
    result = sparse.transpose(lying, (0, 1))
    assert (result.is_coalesced(), result.values().tolist()) == (True, [2, 1])
    assert not sparse.transpose(lying, (0, 1), sort=False).is_coalesced()
    assert not sparse.transpose(torch.sparse_coo_tensor([[0, 0]], [1, 2], (2,))).is_coalesced()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float16, torch.complex64, torch.complex128])
def test_other_types(dtype):
    dense = torch.tensor([[0, 1, 2], [3, 0, 0]]).to(dtype)
    theirs = dense.to_sparse()
    on_device = with_torch.transpose_on_device(theirs, (1, 0), sort=True)
    for result in (sparse.transpose(theirs), sparse.convert(theirs).T.to_torch(), on_device):
        assert result.dtype == dtype
        assert torch.equal(result.to_dense(), dense.T)


@pytest.mark.parametrize("format", ["coo", "csr"])
def test_a_round_trip_keeps_order_and_repeats(format):
    x = in_format(random_coo((4, 5), 40, index=np.int32), format)
    assert_same(sparse.convert(x.to_torch()), x)


def test_what_torch_cannot_hold_is_refused():
    x = sparse.from_dense([[[1, 2], [0, 0]], [[3, 4], [0, 0]]], "csr").to_torch()
    with pytest.raises(UnsupportedError, match="equally many entries.*from 0 to 4"):
        sparse.transpose(x, (1, 0, 2))
    with pytest.raises(UnsupportedError, match="overflows"):
        random_coo((2**40, 2**40), 2).to_torch()
    with pytest.raises(UnsupportedError, match="to_sparse_coo"):
        sparse.transpose(torch.eye(2).to_sparse_csc())
    with pytest.raises(InvalidArgumentError, match="is dense"):
        sparse.transpose(torch.eye(2))


@pytest.mark.parametrize(("indices", "flag"), [([0, 2], True), ([2, 0], False), ([1, 1], False)])
def test_an_exported_tensor_is_coalesced_exactly_if_it_is_sorted_without_repeats(indices, flag):
    assert sparse.coo([indices], [1.0, 2.0], (3,)).to_torch().is_coalesced() == flag


def test_bfloat16_values_may_come_from_torch():
    x = sparse.from_dense(torch.tensor([0, 1.5], dtype=torch.bfloat16))
    assert (x.dtype.name, x.values.tolist()) == ("bfloat16", [1.5])
