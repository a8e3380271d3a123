"""Convolutional networks in torch.nn, which the torch.compile backend is timed and tested on."""

import torch
from torch import nn


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        self.outputs = width * (4 if is_bottleneck else 1)
        self.relu = nn.ReLU(inplace=True)
        if is_bottleneck:
            first = conv_norm(inputs, width, 1)
            second = conv_norm(width, width, 3, stride)
            self.body = nn.Sequential(first, self.relu, second, self.relu, conv_norm(width, self.outputs, 1))
        else:
            self.body = nn.Sequential(conv_norm(inputs, width, 3, stride), self.relu, conv_norm(width, width, 3))
        keeps_shape = stride == 1 and inputs == self.outputs
        self.shortcut = nn.Identity() if keeps_shape else conv_norm(inputs, self.outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.body(x)
        y += self.shortcut(x)
        return self.relu(y)


def resnet(depths: tuple[int, ...], is_bottleneck: bool) -> nn.Module:
    layers = [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, depth in enumerate(depths):
        for number in range(depth):
            layers.append(block := Residual(channels, 64 << stage, 2 if stage and not number else 1, is_bottleneck))
            channels = block.outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = inputs * expansion
        widening = [conv_norm(inputs, wide, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
        depthwise = [conv_norm(wide, wide, 3, stride, wide), nn.ReLU6(inplace=True)]
        self.body = nn.Sequential(*widening, *depthwise, conv_norm(wide, outputs, 1))
        self.keeps_shape = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x) if self.keeps_shape else self.body(x)


def mobilenet_v2() -> nn.Module:
    # Each stage's channels, blocks and first stride.
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    layers = [conv_norm(3, 32, 3, 2), nn.ReLU6(inplace=True)]
    channels = 32
    for stage, (width, depth, stride) in enumerate(stages):
        for number in range(depth):
            layers.append(InvertedResidual(channels, width, 1 if number else stride, 6 if stage else 1))
            channels = width
    layers += [conv_norm(channels, 1280, 1), nn.ReLU6(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


class UNet(nn.Module):
    """Ronneberger's network, with padding and batch norms, in two or three dimensions."""

    def __init__(self, rank: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        kinds = ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
        conv, up, norm, pool = (getattr(nn, f"{kind}{rank}d") for kind in kinds)

        def double(inputs: int, outputs: int) -> nn.Module:
            first, second = (conv(channels, outputs, 3, padding=1, bias=False) for channels in (inputs, outputs))
            return nn.Sequential(first, norm(outputs), nn.ReLU(True), second, norm(outputs), nn.ReLU(True))

        self.encoders = nn.ModuleList(map(double, (3, *widths), widths))
        self.ups = nn.ModuleList(up(wide, narrow, 2, 2) for wide, narrow in zip(widths[::-1], widths[-2::-1]))
        self.decoders = nn.ModuleList(double(2 * width, width) for width in widths[-2::-1])
        self.pool = pool(2)
        self.head = conv(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.encoders[0](x)]
        for encoder in self.encoders[1:]:
            skips.append(encoder(self.pool(skips[-1])))
        x = skips.pop()
        for up, decoder in zip(self.ups, self.decoders):
            x = decoder(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def seeded(model: nn.Module, seed: int = 0) -> nn.Module:
    """The model in eval mode, with weights that keep the signal alive and norms that are not the identity."""
    random = torch.Generator().manual_seed(seed)
    for name, x in model.state_dict().items():
        if x.ndim > 1:
            x.normal_(0, x[0].numel() ** -0.5, generator=random)
        elif name.endswith(("bias", "running_mean")):
            x.normal_(0, 0.1, generator=random)
        elif x.is_floating_point():
            x.uniform_(0.7, 1.3, generator=random)
    return model.eval()


MODELS = {
    "resnet18": (lambda: resnet((2, 2, 2, 2), False), (1, 3, 224, 224)),
    "resnet50": (lambda: resnet((3, 4, 6, 3), True), (1, 3, 224, 224)),
    "unet": (lambda: UNet(2, (32, 64, 128, 256, 512)), (1, 3, 256, 256)),
}
TRAINED_MODELS = {
    "unet": (MODELS["unet"][0], (4, 3, 128, 128)),
    "resnet18": (MODELS["resnet18"][0], (8, 3, 224, 224)),
    "mobilenet_v2": (mobilenet_v2, (8, 3, 224, 224)),
}
"""The networks whose training steps are timed, each with the shape of a batch."""
