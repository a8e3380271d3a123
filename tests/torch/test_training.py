"""A compiled training step runs on the kernels, and gives eager mode's results, gradients and running statistics."""

import copy

import pytest

import tilewright as tw
from tests.torch.checks import assert_same, compiled, torch
from tilewright.torch.recording import recording
from zoo.torch_models import InvertedResidual, Residual, UNet, conv_norm, seeded

nn = torch.nn
functional = torch.nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture(autouse=True)
def with_gradients(fresh_torch):
    with torch.enable_grad():
        yield


def step(model, x):
    """The result and the input's gradient, under a fixed upstream gradient."""
    x = x.detach().requires_grad_(x.requires_grad)
    y = model(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=y.dtype))
    return [y] if x.grad is None else [y, x.grad]


def check(model, *inputs, **keywords):
    """Compare a step on each input with eager mode's, and give the steps of the plans."""
    twin = copy.deepcopy(model)
    fast = compiled(model, **keywords)
    with recording() as steps:
        for x in inputs:
            assert_same(step(fast, x), step(twin, x))
    if isinstance(model, nn.Module):
        assert [x.grad is None for x in model.parameters()] == [x.grad is None for x in twin.parameters()]
        gradients = [[x.grad for x in each.parameters() if x.grad is not None] for each in (model, twin)]
        assert_same((gradients[0], model.state_dict()), (gradients[1], twin.state_dict()))
    return steps


def in_pytorch(steps):
    """The ops that PyTorch ran, less views and the batch norms' counters."""
    return {step.ops[0] for step in steps if step.algorithm == "pytorch" and "view" not in step.reason} - {"aten.add"}


def count(steps, kind):
    return sum(step.ops.count(kind) for step in steps)


def classifier():
    body = [conv_norm(3, 16, 3), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), Residual(16, 16, 2, False)]
    head = [InvertedResidual(16, 16, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)]
    return seeded(nn.Sequential(*body, *head)).train()


def test_a_classifier_trains_on_the_kernels_alone():
    steps = check(classifier(), torch.randn(4, 3, 16, 16))
    assert not in_pytorch(steps)
    assert (count(steps, "ConvolutionBackwardWeights"), count(steps, "ConvolutionBackwardData")) == (7, 6)
    # Saved tensors stay channels-last, so the only image that is reordered is the input.
    reordered = [sorted(step.shape) for step in steps if step.algorithm == "reorder" and len(step.shape) == 4]
    assert not [shape for shape in reordered if shape in ([4, 16, 16, 16], [4, 8, 8, 16], [4, 4, 4, 16], [4, 4, 4, 32])]


def test_a_unet_in_channels_last_with_the_inputs_gradient():
    model = seeded(UNet(2, (16, 16))).train().to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert not in_pytorch(check(model, x))


def test_an_optimisers_step_plans_nothing_again(packings, caplog):
    model, x = classifier(), torch.randn(4, 3, 16, 16)
    twin = copy.deepcopy(model)
    runs = [
        (compiled(model), torch.optim.SGD(model.parameters(), 1e-3)),
        (twin, torch.optim.SGD(twin.parameters(), 1e-3)),
    ]
    for number in range(3):
        caplog.clear()
        packings.clear()
        with caplog.at_level("DEBUG", "tilewright"):
            for each, optimiser in runs:
                optimiser.zero_grad()
                step(each, x)
                optimiser.step()
        assert bool(packings) == any("Lowered" in line for line in caplog.messages) == (number == 0)
    assert_same(model.state_dict(), twin.state_dict())


def test_frozen_layers_get_no_gradient():
    model = seeded(nn.Sequential(*(nn.Sequential(conv_norm(16, 16, 3), nn.ReLU()) for _ in range(3))))
    model[0].requires_grad_(False)
    model[2][0][0].requires_grad_(False)
    steps = check(model, torch.randn(2, 16, 8, 8))
    assert not in_pytorch(steps)
    assert (count(steps, "ConvolutionBackwardWeights"), count(steps, "ConvolutionBackwardData")) == (1, 1)


def test_activations_pools_and_slices():
    def model(x):
        y = functional.hardswish(functional.silu(functional.gelu(functional.mish(x[:, 1:-2]))), inplace=True)
        y = functional.leaky_relu(2 * functional.elu(y - 0.3), 0.1, inplace=True)
        y = functional.avg_pool2d(functional.softplus(y), 3, 2, 1).sigmoid().tanh() * functional.hardsigmoid(
            y[..., :4, :4]
        )
        return functional.adaptive_avg_pool2d(y, 2).softmax(1) + functional.max_pool2d(y, 2).log_softmax(-1)

    assert not in_pytorch(check(model, torch.randn(2, 8, 8, 8, requires_grad=True)))


@pytest.mark.parametrize("norm", [nn.InstanceNorm1d(16, affine=True), nn.BatchNorm1d(16, track_running_stats=False)])
def test_norms_without_running_statistics(norm):
    model = nn.Sequential(nn.Conv1d(16, 16, 3, bias=False), norm)
    assert not in_pytorch(check(model, torch.randn(3, 16, 20)))


def test_the_rest_stays_in_pytorch_and_sees_eager_modes_strides():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.second = nn.Conv2d(16, 16, 3), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 1)

        def forward(self, x):
            y = functional.interpolate(self.norm(self.first(x)), scale_factor=1.5, mode="bilinear")
            return functional.interpolate(self.second(y), size=11).flatten(1).atan()

    steps = check(Mixed(), torch.randn(2, 16, 8, 8))
    assert {"aten.native_group_norm_backward", "aten.upsample_bilinear2d_backward"} <= in_pytorch(steps)
    assert count(steps, "ConvolutionBackwardWeights") == count(steps, "Upsample") == 2


def test_sizes_that_vary():
    model = seeded(nn.Sequential(conv_norm(16, 16, 3, 2), nn.ReLU6(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3))).train()
    steps = check(model, *(torch.randn(shape) for shape in [(3, 16, 20, 22), (2, 16, 23, 18)]), dynamic=True)
    assert count(steps, "ConvolutionBackwardWeights") == 4


def test_a_result_may_be_edited_before_the_backward_pass():
    def model(x):
        return functional.relu6(4 * x, inplace=True)

    x = torch.randn(4, 16, requires_grad=True)
    assert_same(*(step(lambda x, each=each: each(x).mul_(3), x) for each in (compiled(model), model)))


def test_a_graph_may_be_kept_for_a_second_backward_pass():
    def model(x):
        return functional.silu(2 * x).tanh()

    x, fast = torch.randn(4, 16, requires_grad=True), compiled(model)
    expected = torch.autograd.grad(model(x).sum(), x)
    for retain_graph in (False, True):
        loss = fast(x).sum()
        assert_same(torch.autograd.grad(loss, x, retain_graph=retain_graph), expected)
    assert_same(torch.autograd.grad(loss, x), expected)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_checkpointed_layers():
    layers = nn.Conv2d(16, 16, 3), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 4)
    assert count(check(Checkpointed(*layers), torch.randn(2, 16, 8, 8)), "ConvolutionBackwardWeights") == 1


def test_checkpointed_norms_update_their_statistics_once_and_dropout_repeats_its_mask():
    instance_norm = nn.InstanceNorm2d(16, track_running_stats=True)
    model = seeded(Checkpointed(conv_norm(16, 16, 3), nn.ReLU(), nn.Dropout(), instance_norm)).train()
    twin = nn.Sequential(*copy.deepcopy(model))
    x = torch.randn(2, 16, 8, 8, requires_grad=True)
    results = []
    for each, module in [(compiled(model), model), (twin, twin)]:
        torch.manual_seed(1)
        results.append([step(each, x), module[0][0].weight.grad, module.state_dict()])
    assert_same(*results)


@pytest.mark.parametrize(
    "function",
    [lambda x: (2 * x).tanh() + 1, lambda x: (2 * x).tanh().view(-1)[1:], lambda x: x.mul_(2).tanh_()],
    ids=["plain", "view", "in place"],
)
def test_a_second_derivative_is_refused_even_where_no_input_is_saved(function):
    x = torch.randn(4, 16, requires_grad=True)
    fast = compiled(function)
    with pytest.raises(tw.UnsupportedError, match="create_graph=True"):
        torch.autograd.grad(fast(x * 1).sum(), x, create_graph=True)
    with torch.compiler.set_stance("force_eager"):
        hessians = [torch.autograd.functional.hessian(lambda x, f=f: f(x * 1).sum(), x) for f in (fast, function)]
    assert_same(*hessians)


def test_batched_upstream_gradients_and_their_tangents():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 4))
    x, upstream = torch.randn(2, 16, 8, 8, requires_grad=True), torch.randn(3, 2, 4)
    forward_ad = torch.autograd.forward_ad

    def gradients(y):
        batched = torch.autograd.grad(y, x, upstream, is_grads_batched=True, retain_graph=True)
        with forward_ad.dual_level():
            (dual,) = torch.autograd.grad(y, x, forward_ad.make_dual(upstream[0], upstream[1]))
            return batched, forward_ad.unpack_dual(dual).tangent

    assert_same(gradients(compiled(model)(x)), gradients(model(x)))
