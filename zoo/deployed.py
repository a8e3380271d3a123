"""Architectures that people deploy, with seeded weights. `build("convnext_t")`."""

import hashlib
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from tilewright.support.atomic import open_atomically
from zoo.detector import yolo
from zoo.network import Network
from zoo.shipped import MissingModelError

EXPORTS = user_cache_path("tilewright-benchmarks")
"""Holds the latest export of each model."""


def real_esrgan(net: Network, blocks: int = 3) -> str:
    """Real-ESRGAN's trunk, with 3 of its 23 blocks. Each of them is three dense blocks under one more residual."""

    def scaled_sum(branch: str, x: str) -> str:
        return net.op("Add", net.op("Mul", branch, net.constant(np.float32(0.2))), x)

    def dense_block(x: str) -> str:
        parts = [x]
        for _ in range(4):
            joined = net.concat(*parts) if len(parts) > 1 else x
            parts.append(net.op("LeakyRelu", net.conv(joined, 32, activation=None), alpha=0.2))
        return scaled_sum(net.conv(net.concat(*parts), 64, activation=None), x)

    x = head = net.conv(net.INPUT, 64, activation=None)
    for _ in range(blocks):
        x = scaled_sum(dense_block(dense_block(dense_block(x))), x)
    x = net.op("Add", head, net.conv(x, 64, activation=None))
    return net.conv(x, 3, activation=None)


def unet_3d(net: Network) -> str:
    """nnU-Net's plain network, with four levels: instance norms, LeakyReLU, and strides in place of pools."""

    def layer(x: str, width: int, stride: int = 1) -> str:
        y = net.conv(x, width, 3, stride, activation=None)
        scale = net.constant(1 + net.random.standard_normal(width, np.float32) / 10)
        return net.op("LeakyRelu", net.op("InstanceNormalization", y, scale, net.normal(width, 0.1)))

    x = net.INPUT
    skips = []
    for level in range(4):
        x = layer(layer(x, 32 << level, 2 if level else 1), 32 << level)
        skips.append(x)
    for skip in reversed(skips[:-1]):
        width = net.channels[skip]
        x = layer(layer(net.concat(net.upsample(x, width), skip), width), width)
    return net.conv(x, 3, 1, activation=None)


SHAPES = {
    "yolo": (1, 3, 320, 320),
    "real_esrgan": (1, 3, 64, 64),
    "unet_3d": (1, 1, 32, 48, 48),
    "efficientnet_b0": (1, 3, 224, 224),
    "regnet_y": (1, 3, 224, 224),
    "convnext_t": (1, 3, 224, 224),
    "mobilevit_s": (1, 3, 256, 256),
    "segformer_b0": (1, 3, 512, 512),
    "rt_detr": (1, 3, 640, 640),
    "dinov2_small": (1, 3, 224, 224),
    "whisper_tiny_encoder": (1, 80, 3000),
}
WRITTEN: dict[str, Callable[[Network], str]] = {"yolo": yolo, "real_esrgan": real_esrgan, "unet_3d": unet_3d}
"""Each other model is exported by the function of its name in `exported.py`."""


def build(name: str) -> tuple[bytes, np.ndarray]:
    """The model's bytes and an input for it."""
    net = Network(SHAPES[name])
    source = net.serialize(WRITTEN[name](net)) if name in WRITTEN else _exported(name)
    return source, net.random.standard_normal(net.shape, np.float32)


def _exported(name: str) -> bytes:
    """An export takes up to a minute, so it is kept until its code or one of the libraries changes."""
    try:
        recipe = [version("torch"), version("transformers"), SHAPES[name]]
    except PackageNotFoundError as error:
        raise MissingModelError(f"{error.name} is not installed.") from error
    recipe += [Path(__file__).with_name(file).read_bytes() for file in ("exported.py", "torch_models.py")]
    path = EXPORTS / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]}.onnx"
    if not path.exists():
        from zoo import exported  # Importing transformers takes seconds.

        source = getattr(exported, name)(SHAPES[name])
        EXPORTS.mkdir(parents=True, exist_ok=True)
        for outdated in EXPORTS.glob(f"{name}-*.onnx"):
            outdated.unlink()
        with open_atomically(path) as file:
            file.write(source)
    return path.read_bytes()
