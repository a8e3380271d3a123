"""Weights are packed once, and again when they change."""

import gc
import weakref

import numpy as np
import pytest

from tests.torch.checks import assert_same, compiled, small_network, steps, torch

backend = pytest.importorskip("tilewright.torch")
prune = pytest.importorskip("torch.nn.utils.prune")


def optimiser_step(model, x, **keywords):
    with torch.enable_grad():
        model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.5, **keywords).step()


def new_statistics(model, x):
    model.train()(3 * x)
    model.eval()


CHANGES = {
    "load_state_dict": lambda model, x: model.load_state_dict(small_network(1).state_dict()),
    "assign": lambda model, x: model.load_state_dict(small_network(1).state_dict(), assign=True),
    "optimiser": optimiser_step,
    "fused optimiser": lambda model, x: optimiser_step(model, x, fused=True),
    "one element": lambda model, x: model[2].weight[0, 1].add_(5),
    "through data": lambda model, x: model[2].weight.data.mul_(2),
    "new data": lambda model, x: setattr(model[2].weight, "data", torch.randn(8, 16, 1, 1)),
    "batch statistics": new_statistics,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_packed_again(change, packings):
    model, x = small_network(), torch.randn(1, 8, 12, 12)
    fast = compiled(model)
    before = fast(x)
    assert torch.equal(fast(x), before) and len(packings) == 1
    CHANGES[change](model, x)
    assert not torch.allclose(model(x), before, atol=1e-2)
    for _ in range(2):
        assert_same(fast(x), model(x))
    assert len(packings) == 2


def test_refresh_shows_an_edit_that_left_no_sign():
    model, x = small_network(), torch.randn(1, 8, 12, 12)
    fast = compiled(model)
    before = fast(x)
    # Neither an end of the tensor, nor its largest or smallest element.
    weight = model[2].weight.data.view(-1)
    weight[1 + weight[1:-1].abs().median(0).indices] += 5
    assert torch.equal(fast(x), before)
    backend.refresh()
    assert_same(fast(x), model(x))


def test_instances_of_one_class_keep_their_own_weights(packings):
    models, x = [small_network(seed) for seed in range(3)], torch.randn(1, 8, 12, 12)
    for model in 2 * models:
        assert_same(compiled(model)(x), model(x))
    assert len(packings) == 3


def test_packed_weights_go_with_their_model(monkeypatch):
    from tilewright.torch.partition import TorchPartition

    packed, pack = weakref.WeakSet(), TorchPartition._pack
    monkeypatch.setattr(TorchPartition, "_pack", lambda *given: packed.add(result := pack(*given)) or result)
    fast, x = compiled(lambda model, x: model(x)), torch.randn(1, 8, 12, 12)
    first, second = small_network(0), small_network(1)
    fast(first, x), fast(second, x)
    assert len(packed) == 2
    del second
    gc.collect()
    assert len(packed) == 1


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = small_network(), torch.randn(1, 8, 12, 12)
        fast = compiled(model)
        assert_same(fast(x), model(x))
        model.load_state_dict(small_network(1).state_dict())
        assert_same(fast(x), model(x))


class Lookup(torch.nn.Module):
    def __init__(self, kept_as, writes):
        super().__init__()
        keys, self.writes = torch.randn(64, 32), writes
        if kept_as == "buffer":
            self.register_buffer("keys", keys)
        else:
            self.keys = torch.nn.Parameter(keys) if kept_as == "parameter" else keys

    def forward(self, query):
        if self.writes:
            self.keys[5] = query[0]
            torch._dynamo.graph_break()
        return query @ self.keys.T


@pytest.mark.parametrize(
    ("kept_as", "writes"), [("attribute", False), ("attribute", True), ("buffer", False), ("parameter", False)]
)
def test_an_edit_of_part_of_an_inference_tensor_is_seen(kept_as, writes):
    with torch.inference_mode():
        model = Lookup(kept_as, writes)
        fast = compiled(model)
        for query in torch.randn(3, 2, 32):
            assert_same(fast(query), query @ model.keys.T)
            model.keys[7, 3] += 1


def test_folded_weights_are_written_where_numpy_takes_dlpack_as_read_only(monkeypatch):
    def read_only(value, from_dlpack=np.from_dlpack):
        array = from_dlpack(value)
        array.flags.writeable = False
        return array

    model, x = prune.l1_unstructured(torch.nn.Conv2d(8, 8, 1), "weight", 0.5), torch.randn(1, 8, 4, 4)
    monkeypatch.setattr(np, "from_dlpack", read_only)
    assert_same(compiled(model, mode="reduce-overhead")(x), model(x))


def test_masks_reach_the_pruned_algorithm(packings):
    model, x = torch.nn.Sequential(torch.nn.Conv2d(256, 256, 1), torch.nn.ReLU()), torch.randn(1, 256, 28, 28)
    fast, layer = compiled(model), prune.l1_unstructured(model[0], "weight", 0.95)
    assert_same(fast(x), model(x))
    assert "pruned" in [step.algorithm for step in steps(fast, x)]
    # The hook's result is the module's to change.
    layer.weight.zero_()
    fast(x)
    assert torch.equal(layer.weight, layer.weight_orig * layer.weight_mask) and len(packings) == 1
    prune.l1_unstructured(layer, "weight", 0.5)
    assert_same(fast(x), model(x))


UNCOUNTED = {
    "scaling": lambda weight: weight.mul_(2),
    "clipping": lambda weight: weight.clamp_(-weight.abs().max() / 2, weight.abs().max() / 2),
    "pruning": lambda weight: weight.mul_(weight.abs() > weight[weight != 0].abs().median()),
}


@pytest.mark.parametrize("edit", UNCOUNTED)
def test_an_uncounted_edit_of_a_sparse_weight_is_seen(edit):
    model, x = torch.nn.Conv2d(64, 64, 1), torch.randn(1, 64, 4, 4)
    model.weight.mul_(torch.rand_like(model.weight) < 0.02)
    fast = compiled(model)
    before = fast(x)
    UNCOUNTED[edit](model.weight.data)
    assert not torch.allclose(model(x), before, atol=1e-2)
    assert_same(fast(x), model(x))
