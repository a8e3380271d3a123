"""The benchmark's architectures as ONNX models with seeded weights: `build("resnet50")`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from zoo.network import Network


def resnet(net: Network, depths: list[int], bottleneck: bool) -> str:
    x = net.pool(net.conv(net.INPUT, net.wide(64), 7, 2), 3, 1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width = net.wide(64 << stage)
            stride = 2 if stage and not block else 1
            if bottleneck:
                y = net.conv(net.conv(x, width, 1), width, 3, stride)
                y = net.conv(y, 4 * width, 1, activation=None, gain=0.3)
            else:
                y = net.conv(net.conv(x, width, 3, stride), width, activation=None, gain=0.3)
            if net.channels[y] != net.channels[x]:
                x = net.conv(x, net.channels[y], 1, stride, activation=None)
            x = net.op("Relu", net.op("Add", x, y))
    return net.classify(x)


def vgg16_features(net: Network) -> str:
    """The convolutional part of VGG-16."""
    x = net.INPUT
    for width, depth in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(depth):
            x = net.conv(x, net.wide(width))
        x = net.pool(x)
    return x


def unet(net: Network) -> str:
    def conv_pair(x: str, width: int) -> str:
        return net.conv(net.conv(x, width), width)

    x = net.INPUT
    skips = []
    base = net.wide(32)
    for level in range(4):
        skips.append(conv_pair(x, base << level))
        x = net.pool(skips[-1])
    x = conv_pair(x, base << 4)
    for skip in reversed(skips):
        width = net.channels[skip]
        x = conv_pair(net.concat(skip, net.upsample(x, width)), width)
    return net.conv(x, 2, 1, activation=None)


def edsr(net: Network, blocks: int = 16) -> str:
    width = net.wide(64)
    x = head = net.conv(net.INPUT, width, activation=None)
    for _ in range(blocks):
        x = net.op("Add", x, net.conv(net.conv(x, width), width, activation=None, gain=0.2))
    x = net.conv(net.op("Add", head, net.conv(x, width, activation=None)), 4 * width, activation=None)
    return net.conv(net.op("DepthToSpace", x, blocksize=2, mode="CRD", channels=width), 3, activation=None)


def mobilenet_v1(net: Network) -> str:
    x = net.conv(net.INPUT, net.wide(32), 3, 2)
    blocks = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
    for width, stride in blocks:
        x = net.conv(net.depthwise(x, stride), net.wide(width), 1)
    return net.classify(x)


def mobilenet_v2(net: Network) -> str:
    x = net.conv(net.INPUT, net.wide(32), 3, 2, activation="Relu6")
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, width, depth, stride in stages:
        for block in range(depth):
            y = net.conv(x, expansion * net.channels[x], 1, activation="Relu6") if expansion > 1 else x
            y = net.conv(
                net.depthwise(y, 1 if block else stride, "Relu6"), net.wide(width), 1, activation=None, gain=0.5
            )
            x = net.op("Add", x, y) if block else y
    return net.classify(net.conv(x, net.wide(1280), 1, activation="Relu6"))


def csp_backbone(net: Network) -> str:
    """The backbone of a small YOLO: SiLU, Split and Concat around 3x3 pairs."""
    conv = partial(net.conv, activation="SiLU")
    base = net.wide(32)
    x = conv(net.INPUT, base, 3, 2)
    for level, depth in enumerate([1, 2, 2, 1], 1):
        width = base << level
        parts = net.halve(conv(conv(x, width, 3, 2), width, 1))
        for _ in range(depth):
            parts.append(net.op("Add", parts[-1], conv(conv(parts[-1], width // 2), width // 2)))
        x = conv(net.concat(*parts), width, 1)
    return x


IMAGE = (1, 3, 224, 224)
MODELS: dict[str, tuple[tuple[int, ...], Callable[[Network], str]]] = {
    "resnet18": (IMAGE, partial(resnet, depths=[2, 2, 2, 2], bottleneck=False)),
    "resnet50": (IMAGE, partial(resnet, depths=[3, 4, 6, 3], bottleneck=True)),
    "vgg16": (IMAGE, vgg16_features),
    "unet": ((1, 3, 256, 256), unet),
    "edsr": ((1, 3, 128, 128), edsr),
    "mobilenet_v2": (IMAGE, mobilenet_v2),
    "csp": ((1, 3, 640, 640), csp_backbone),
    "mobilenet_v1": (IMAGE, mobilenet_v1),
}


def build(
    name: str, sparsity: float = 0.0, *, width: float = 1, batch: int = 1, odd: bool = False
) -> tuple[bytes, np.ndarray]:
    """The model's bytes and an input for it.

    `sparsity` is the share of zeros in its convolutions' weights, and `width` multiplies its channels.
    """
    (_, channels, *size), architecture = MODELS[name]
    if odd:
        # A U-Net's skip connections need sizes that halve four times, so its smallest maps are the odd ones.
        size = [length + more for length, more in zip(size, (16, -16) if architecture is unet else (3, -13))]
    shape = (batch, channels, *size)
    net = Network(shape, sparsity, width)
    return net.serialize(architecture(net)), net.random.standard_normal(shape, np.float32)
