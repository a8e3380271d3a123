"""Whole networks equal eager mode, with every convolution on our kernels."""

import pytest

from tests.torch.checks import assert_same, compiled, left_to_pytorch, our_convolutions, steps, torch

models = pytest.importorskip("zoo.torch_models")
nn, F, conv_norm = torch.nn, torch.nn.functional, models.conv_norm


class InvertedResidual(nn.Module):
    def __init__(self, inputs, wide, outputs, kernel, stride, activation):
        super().__init__()
        depthwise = conv_norm(wide, wide, kernel, stride, groups=wide)
        self.expand = nn.Sequential(conv_norm(inputs, wide, 1), activation(True), depthwise, activation(True))
        gate = [nn.Conv2d(wide, wide // 4, 1), nn.ReLU(), nn.Conv2d(wide // 4, wide, 1), nn.Hardsigmoid()]
        self.excite, self.project = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate), conv_norm(wide, outputs, 1)

    def forward(self, x):
        y = self.expand(x)
        y = self.project(self.excite(y) * y)
        return x + y if x.shape == y.shape else y


def mobilenet_v3():
    rows = [(16, 64, 24, 3, 2, nn.ReLU), (24, 96, 40, 5, 2, nn.Hardswish), (40, 240, 40, 5, 1, nn.Hardswish)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 64), nn.Hardswish(), nn.Dropout(), nn.Linear(64, 10)]
    return nn.Sequential(conv_norm(3, 16, 3, 2), nn.Hardswish(True), *(InvertedResidual(*row) for row in rows), *head)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix, self.scale = nn.Conv2d(width, width, 7, padding=3, groups=width), nn.Parameter(torch.ones(width))
        wide = 4 * width
        self.mlp = nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))

    def forward(self, x):
        return x + (self.scale * self.mlp(self.mix(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def convnext():
    first = [nn.Conv2d(3, 32, 4, 4), ChannelNorm(32), ConvNeXtBlock(32), ConvNeXtBlock(32)]
    second = [ChannelNorm(32), nn.Conv2d(32, 64, 2, 2), ConvNeXtBlock(64)]
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), ChannelNorm(64), nn.Flatten(), nn.Linear(64, 10))


class GatedLayer(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 32, 3, dilation=dilation))

    def forward(self, x):
        signal, gate = self.conv(F.pad(x, (2 * self.conv.dilation[0], 0))).chunk(2, 1)
        return x + signal.tanh() * gate.sigmoid()


def audio_stack():
    front = [nn.Conv1d(1, 16, 10, 5), nn.GroupNorm(4, 16), nn.GELU(), GatedLayer(1), GatedLayer(4), nn.MaxPool1d(2)]
    return nn.Sequential(*front, nn.ConvTranspose1d(16, 16, 4, 2, 1), nn.LeakyReLU(), nn.Conv1d(16, 1, 7, 1, "same"))


NETWORKS = {
    "resnet": (lambda: models.resnet((2, 2, 2, 2), False), (2, 3, 64, 64)),
    "mobilenet_v3": (mobilenet_v3, (2, 3, 64, 64)),
    "convnext": (convnext, (2, 3, 64, 64)),
    "unet_2d": (lambda: models.UNet(2, (16, 32, 64)), (1, 3, 48, 64)),
    "unet_3d": (lambda: models.UNet(3, (16, 32)), (1, 3, 8, 12, 16)),
    "audio": (audio_stack, (2, 1, 1000)),
}


def convolutions_in(model):
    return sum(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_runs_wholly_on_our_kernels(name):
    make, shape = NETWORKS[name]
    model, x = models.seeded(make()), torch.randn(shape)
    fast = compiled(model)
    assert_same(fast(x), model(x))
    assert our_convolutions(fast, x) == convolutions_in(model)
    assert left_to_pytorch(fast, x) == []


def test_a_linear_layer_fuses_across_its_batch_axes():
    fused = [step.ops for step in steps(ConvNeXtBlock(32), torch.randn(2, 32, 8, 8))]
    assert ("MatMul", "GELU") in fused and ("MatMul", "Multiply", "Add") in fused


@pytest.mark.parametrize("moved", ["input", "model", "both"])
def test_channels_last_gives_the_strides_of_eager_mode(moved):
    model, x = models.seeded(models.UNet(2, (16, 32))), torch.randn(2, 3, 16, 24)
    if moved != "model":
        x = x.to(memory_format=torch.channels_last)
    if moved != "input":
        model.to(memory_format=torch.channels_last)
    assert_same(compiled(model)(x), model(x))


def test_resnet_50_from_transformers():
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    except OSError as error:
        pytest.skip(f"microsoft/resnet-50 cannot be downloaded: {error}")
    fast, x = compiled(model), torch.randn(1, 3, 224, 224)
    assert_same(fast(pixel_values=x).logits, model(pixel_values=x).logits)
    assert our_convolutions(fast, x) == convolutions_in(model) == 53


@torch.library.custom_op("tilewright_tests::mirror", mutates_args=())
def mirror(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy()[..., ::-1].copy())


mirror.register_fake(lambda x: x.new_empty(x.shape))


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(conv_norm(8, 8, 3) for _ in range(3))

    def forward(self, x):
        skip = self.layers[0](x)
        y = self.layers[1](mirror(skip)) + skip
        torch._dynamo.graph_break()
        return self.layers[2](y)


def test_a_graph_break_and_a_custom_op_in_the_middle():
    model, x = models.seeded(Interrupted()), torch.randn(1, 8, 12, 12)
    assert_same(compiled(model)(x), model(x))
    order = [step.ops[0] for step in steps(model, x) if step.ops[0] != "Reorder"]
    assert order == ["Convolution", "tilewright_tests.mirror", "Convolution", "Convolution"]
