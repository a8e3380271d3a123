"""torch's tensors come back as torch's, with gradients, through the kernels and through array operations."""

import itertools

import numpy as np
import pytest

from tests.sparse.naive import as_csr, assert_is_transpose, assert_same, dense_of, in_format, random_coo
from tilewright import InvalidArgumentError, UnsupportedError, sparse
from tilewright.sparse import native, schedule

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|invariant)")

DEVICES = [
    "cpu",
    "cpu, in stages",
    "cpu, by array operations",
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
    (sparse.from_dense(CHECKERBOARD), (2, 0, 1)),
    (sparse.from_dense(CHECKERBOARD[:, 0]), (1, 0)),
    (sparse.coo([[2, 0, 1], [0, 3, 1]], np.arange(18.0).reshape(3, 2, 3), (3, 4, 2, 3)), (1, 0, 3, 2)),
    (sparse.coo([[2, 0, 1], [0, 3, 1]], [1.0, 2.0, 3.0], (3, 4)), (1, 0)),
    (random_coo((3, 2), 0, dtype=float), (1, 0)),
    (as_csr(random_coo((2, 3, 2), 0, dtype=float)), (2, 0, 1)),
]
every_case = pytest.mark.parametrize(("x", "perm"), CASES, ids=str)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if "in stages" in request.param:
        monkeypatch.setattr(schedule, "FEW_ENTRIES", 0)
    if "by array operations" in request.param:
        monkeypatch.setattr("tilewright.sparse.torch_parts.patterns.has_kernels", lambda x: False)
        monkeypatch.delattr(native, "_loaded")
        monkeypatch.setattr(native, "is_coalesced", lambda *_: False)
    return request.param.partition(",")[0]


def mask_of(x):
    return dense_of(x.with_values(np.ones_like(x.values))) > 0


def random_like(tensor, form, seed=0):
    """A gradient for a sparse tensor."""
    rng = np.random.default_rng(seed)
    tensor = tensor.detach()
    if form == "same pattern":
        ours = sparse.convert(tensor)
        return ours.with_values(rng.standard_normal(ours.values.shape)).to_torch().to(tensor.device)
    dense = torch.tensor(rng.standard_normal(tensor.shape) * (rng.random(tensor.shape) < 0.7), device=tensor.device)
    if form == "csr" and tensor.ndim == 2:
        return dense.to_sparse_csr()
    coo = dense.to_sparse(tensor.ndim - tensor.dense_dim()) if tensor.ndim > tensor.dense_dim() else dense.to_sparse()
    if form == "unsorted with repeats":
        indices = torch.cat([coo.indices().flip(1), coo.indices()], 1)
        return torch.sparse_coo_tensor(indices, torch.cat([coo.values().flip(0), coo.values()]), coo.shape)
    return {"dense": dense, "no dense axes": dense.to_sparse()}.get(form, coo)


FORMS = ["dense", "same pattern", "coo", "csr", "unsorted with repeats", "no dense axes"]


@every_case
def test_the_result_has_the_same_layout_and_device(device, x, perm):
    for theirs in (x.to_torch().to(device), x.to_torch().to(device).requires_grad_()):
        result = sparse.transpose(theirs, perm)
        assert (result.layout, result.device) == (theirs.layout, theirs.device)
        assert_is_transpose(sparse.convert(result), x, perm)
        np.testing.assert_array_equal(result.detach().to_dense().cpu(), dense_of(x).transpose(perm))


@every_case
def test_the_gradient_is_the_dense_one_times_the_mask(device, x, perm):
    leaf = x.to_torch().to(device).requires_grad_()
    for form, sort in itertools.product(FORMS, [True, False]):
        result = sparse.transpose(leaf, perm, sort=sort)
        upstream = random_like(result, form)
        if upstream.layout == torch.sparse_csr and leaf.is_sparse:
            continue  # Autograd refuses it.
        (gradient,) = torch.autograd.grad(result, leaf, upstream)
        assert gradient.layout == leaf.layout
        expected = upstream.to_dense().cpu().numpy().transpose(np.argsort(perm)) * mask_of(x)
        np.testing.assert_allclose(gradient.to_dense().cpu(), expected, atol=1e-14)
        if gradient.is_sparse and gradient.is_coalesced():
            assert torch.equal(gradient.indices(), gradient.clone()._coalesced_(False).coalesce().indices())


@every_case
def test_the_second_derivative_transposes_what_lies_under_the_mask(device, x, perm):
    leaf = x.to_torch().to(device).requires_grad_()
    for first_form, second_form in itertools.product(FORMS[:3], [*FORMS[:3], "unsorted with repeats"]):
        result = sparse.transpose(leaf, perm)
        upstream = random_like(result, first_form).requires_grad_()
        (gradient,) = torch.autograd.grad(result, leaf, upstream, create_graph=True)
        direction = random_like(gradient, second_form, seed=1)
        (second,) = torch.autograd.grad(gradient, upstream, direction)
        assert second.layout == upstream.layout
        expected = (direction.to_dense().cpu().numpy() * mask_of(x)).transpose(perm)
        np.testing.assert_allclose(second.to_dense().cpu(), expected, atol=1e-14)


@pytest.mark.parametrize("format", ["coo", "csr"])
def test_a_gradient_with_the_results_pattern_only_moves_values(monkeypatch, format):
    leaf = sparse.from_dense(CHECKERBOARD[:, 0], format).to_torch().requires_grad_()
    result = sparse.transpose(leaf)
    upstream = result.detach().clone()
    kernels = []
    loaded = native._loaded
    monkeypatch.setattr(native, "_loaded", lambda *key: kernels.append(key[1].__name__) or loaded(*key))
    (gradient,) = torch.autograd.grad(result, leaf, upstream)
    assert kernels == ["move_rows"]
    assert torch.equal(gradient.values(), leaf.values())


def test_the_result_may_be_edited_in_place():
    leaf = sparse.coo([[0, 0, 1], [1, 2, 0]], [1.0, 2.0, 3.0], (3, 3)).to_torch().requires_grad_()
    weights = torch.arange(9.0, dtype=torch.float64).reshape(3, 3)
    (gradient,) = torch.autograd.grad(sparse.transpose(leaf).t_(), leaf, weights.to_sparse())
    assert gradient.coalesce().values().tolist() == [1, 2, 3]


def wipe_indices(x):
    return x.t_() if x.is_sparse else x.zero_()


@pytest.mark.parametrize("format", ["coo", "csr"])
def test_an_edit_of_a_gradient_reaches_no_other_tensor_or_derivative(format):
    dense = np.triu(np.arange(1.0, 10).reshape(3, 3))
    leaf = sparse.from_dense(dense, format).to_torch().requires_grad_()
    result = sparse.transpose(leaf)
    ones = torch.ones(3, 3, dtype=torch.float64, requires_grad=True)
    wipe_indices(*torch.autograd.grad(result, leaf, ones, retain_graph=True))
    np.testing.assert_array_equal(leaf.detach().to_dense(), dense)
    (gradient,) = torch.autograd.grad(result, leaf, ones, create_graph=True)
    with torch.no_grad():
        wipe_indices(leaf)
        wipe_indices(result)
    (second,) = torch.autograd.grad(gradient, ones, torch.tensor(dense))
    np.testing.assert_array_equal(second, dense.T)


@pytest.mark.parametrize("form", ["dense", "same pattern", "csr"])
def test_the_gradients_at_a_csr_tensors_repeats_add_up(device, form):
    x = sparse.csr([0, 3, 3, 4], [1, 0, 1, 2], [1.0, 2.0, 3.0, 4.0], (3, 3))
    leaf = x.to_torch().to(device).requires_grad_()
    result = sparse.transpose(leaf)
    dense = torch.arange(1.0, 10, dtype=torch.float64, device=device).reshape(3, 3)
    upstream = {"dense": dense, "csr": dense.to_sparse_csr(), "same pattern": result.detach()}[form]
    (gradient,) = torch.autograd.grad(result, leaf, upstream)
    expected = dense_of(x) if form == "same pattern" else dense.cpu().numpy().T * mask_of(x)
    np.testing.assert_allclose(dense_of(sparse.convert(gradient)), expected, atol=1e-14)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_plan_moves_the_tangent_in_forward_mode():
    plan = sparse.TransposePlan(sparse.from_dense([[1, 2], [3, 0]]))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        moved = plan.forward(forward_ad.make_dual(torch.ones(3), torch.arange(3.0)))
        assert forward_ad.unpack_dual(moved).tangent.tolist() == [0, 2, 1]


@pytest.mark.parametrize("case", [3, 7, 13])
def test_a_plan_moves_torchs_values_under_autograd(case):
    x, perm = CASES[case]
    plan = sparse.TransposePlan(x.to_torch().requires_grad_(), perm)
    values = torch.tensor(x.values, requires_grad=True)
    np.testing.assert_array_equal(plan.forward(values).detach(), plan.result.values)
    dense = torch.rand(plan.result.shape, dtype=torch.float64, requires_grad=True)
    np.testing.assert_array_equal(plan.backward(dense).detach(), plan.backward(dense.detach().numpy()))
    assert torch.autograd.gradcheck(plan.backward, dense, fast_mode=True)
    assert torch.autograd.gradcheck(plan.forward, values, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda values: plan.forward(values) ** 3, values / 999, fast_mode=True)
    with pytest.raises(InvalidArgumentError, match="values has shape"):
        plan.forward(values[1:])
    with pytest.raises(InvalidArgumentError, match=r"is sparse.*x.values\(\)"):
        plan.forward(x.to_torch())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_bad_index_is_named(requires_grad):
    x = torch.sparse_coo_tensor([[0, 1], [1, 2]], [1.0, 2.0], (2, 2), check_invariants=False)
    rows = torch.sparse_csr_tensor([0, 1, 2], [1, 2], [1.0, 2.0], (2, 2), check_invariants=False)
    for tensor in (x, rows):
        with pytest.raises(InvalidArgumentError, match="Entry 1 has the index 2 on axis 1"):
            sparse.transpose(tensor.requires_grad_(requires_grad))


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
def test_other_types(device, dtype):
    dense = torch.tensor([[0, 1, 2], [3, 0, 0]]).to(dtype)
    theirs = dense.to_sparse()
    for result, expected in (
        (sparse.transpose(theirs.to(device)), dense.T),
        (sparse.convert(theirs).to_torch(), dense),
    ):
        assert result.dtype == dtype
        assert torch.equal(result.to_dense().cpu(), expected)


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
