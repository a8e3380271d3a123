"""Weights are packed once, and again when they change."""

import gc
import weakref

import numpy as np
import pytest

from tests.torch.checks import assert_same, compiled, small_network, steps, torch

backend = pytest.importorskip("tilewright.torch")
inductor_config = pytest.importorskip("torch._inductor.config")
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


def swap_filters(weight):
    weight[[2, 5]] = weight[[5, 2]]


def through_numpy(weight):
    weight.numpy()[3, 7] += 1


PARTIAL_EDITS = {
    "one filter": lambda weight: weight[5].zero_(),
    "two signs": lambda weight: weight[3, 4:6].neg_(),
    "a swap": swap_filters,
    "a rotation": lambda weight: weight[3].copy_(weight[3].roll(1, 0)),
    "NumPy": through_numpy,
    "the storage": lambda weight: torch.empty(0).set_(weight.untyped_storage())[37].add_(1),
}


@pytest.mark.parametrize("layout", ["dense", "transposed", "with gaps"])
def test_an_uncounted_edit_of_part_of_a_weight_is_seen(layout, packings):
    model, x = torch.nn.Linear(16, 8), torch.randn(4, 16)
    values = {"dense": torch.randn(8, 16), "transposed": torch.randn(16, 8).T, "with gaps": torch.randn(8, 48)[:, 1::3]}
    model.weight.data = values[layout]
    fast = compiled(model)
    for name, edit in PARTIAL_EDITS.items():
        before = fast(x)
        edit(model.weight.data)
        assert not torch.allclose(model(x), before, atol=1e-2), name
        assert_same(fast(x), model(x))
    model.weight.data[-1, -1] += 1
    assert_same(fast(x), model(x))
    assert len(packings) == len(PARTIAL_EDITS) + 2


@pytest.mark.parametrize("inductor_freezes", [False, True])
def test_new_strides_at_the_same_address_are_seen(inductor_freezes):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    fast = compiled(model)
    with inductor_config.patch(freezing=inductor_freezes):
        fast(x)
        model.weight.data = model.weight.data.T
        assert_same(fast(x), model(x))


def test_edits_of_a_buffer_a_mask_and_a_closures_tensor_are_seen():
    model, x, captured = small_network(), torch.randn(1, 8, 12, 12), torch.randn(5, 12)
    model.register_buffer("table", torch.randn(5, 7))
    model.register_buffer("hidden", torch.zeros(5, 7, dtype=torch.bool))

    def function(x):
        return model(x) @ captured.T @ model.table.masked_fill(model.hidden, 0)

    fast = compiled(function)
    for tensor in (model[0][1].running_mean, model.table, model.hidden, captured):
        before = fast(x)
        tensor.numpy().flat[-2] = 3
        assert not torch.allclose(function(x), before, atol=1e-2)
        assert_same(fast(x), function(x))


def test_a_layer_scale_is_a_weight_but_a_buffer_that_scales_is_an_input(packings):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    model.scale = torch.nn.Parameter(torch.randn(8))
    model.register_buffer("mask", torch.ones(8))

    def function(x):
        return model(x) * model.scale * model.mask

    fast = compiled(function)
    fast(x)
    model.mask[2] = 0
    assert_same(fast(x), function(x))
    assert len(packings) == 1
    model.scale.data[3] += 5
    assert_same(fast(x), function(x))
    assert len(packings) == 2


def test_a_frozen_model_sees_counted_edits_and_others_after_refresh():
    model, x = small_network(), torch.randn(1, 8, 12, 12)
    fast = compiled(model, options={"frozen": True})
    fast(x)
    model.load_state_dict(small_network(1).state_dict())
    before = fast(x)
    assert_same(before, model(x))
    model[2].weight.data[5] = 0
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
