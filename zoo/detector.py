"""A whole detector with the layers and the size of YOLOv8n: a backbone, a feature pyramid and a decoding head."""

from functools import partial

import numpy as np

from zoo.network import Network

SIDE = 640
CLASSES = 80
BINS = 16
# SiLU passes less of a signal than ReLU does. With a lower gain the signal fades, and with a higher one it explodes.
_GAIN = 1.065


def build_detector() -> tuple[bytes, np.ndarray]:
    """The model's bytes and an input for it."""
    net = Network((1, 3, SIDE, SIDE))
    return net.serialize(yolo(net)), net.random.standard_normal(net.shape, np.float32)


def yolo(net: Network) -> str:
    heads = [_head(net, x) for x in _pyramid(net, *_backbone(net))]
    return _decode(net, net.op("Concat", *heads, axis=2))


def _conv(net: Network, x: str, width: int, size: int = 3, stride: int = 1) -> str:
    return net.conv(x, width, size, stride, activation="SiLU", gain=_GAIN)


def _split_block(net: Network, x: str, width: int, depth: int = 1, residual: bool = False) -> str:
    conv = partial(_conv, net)
    parts = net.halve(conv(x, width, 1))
    for _ in range(depth):
        y = conv(conv(parts[-1], width // 2), width // 2)
        parts.append(net.op("Add", parts[-1], y) if residual else y)
    return conv(net.concat(*parts), width, 1)


def _backbone(net: Network) -> list[str]:
    """The maps at strides 8, 16 and 32."""
    conv = partial(_conv, net)
    maps = [conv(net.INPUT, 16, 3, 2)]
    for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1)):
        maps.append(_split_block(net, conv(maps[-1], width, 3, 2), width, depth, residual=True))
    pools = [conv(maps.pop(), 128, 1)]
    for _ in range(3):
        pools.append(net.op("MaxPool", pools[-1], kernel_shape=[5, 5], pads=[2] * 4))
    return [*maps[2:], conv(net.concat(*pools), 256, 1)]


def _pyramid(net: Network, fine: str, middle: str, coarse: str) -> list[str]:
    def doubled(x: str) -> str:
        return net.op("Resize", x, "", net.constant(np.float32([1, 1, 2, 2])), mode="nearest")

    middle = _split_block(net, net.concat(doubled(coarse), middle), 128)
    fine = _split_block(net, net.concat(doubled(middle), fine), 64)
    middle = _split_block(net, net.concat(_conv(net, fine, 64, 3, 2), middle), 128)
    coarse = _split_block(net, net.concat(_conv(net, middle, 128, 3, 2), coarse), 256)
    return [fine, middle, coarse]


def _head(net: Network, x: str) -> str:
    """[1, box bins and classes, anchor]"""
    conv = partial(_conv, net)
    branches = [net.conv(conv(conv(x, width), width), width, 1, activation=None) for width in (4 * BINS, CLASSES)]
    return _reshaped(net, net.concat(*branches), 1, 4 * BINS + CLASSES, -1)


def _decode(net: Network, x: str) -> str:
    """[1, two corners and the classes' scores, anchor]. Each side of a box is the mean of a distribution over bins."""
    bins = net.op("Transpose", _reshaped(net, _sliced(net, x, 0, 4 * BINS), 1, 4, BINS, -1), perm=[0, 2, 1, 3])
    values = net.constant(np.arange(BINS, dtype=np.float32).reshape(1, BINS, 1, 1))
    sides = _reshaped(net, net.op("Conv", net.op("Softmax", bins, axis=1), values), 1, 4, -1)
    sizes = [[length // stride for length in net.shape[2:]] for stride in (8, 16, 32)]
    grids = [np.indices(size, np.float32).reshape(1, 2, -1) + 0.5 for size in sizes]
    anchors = net.constant(np.concatenate(grids, axis=2))
    first = net.op("Sub", anchors, _sliced(net, sides, 0, 2), channels=2)
    last = net.op("Add", anchors, _sliced(net, sides, 2, 4), channels=2)
    return net.concat(first, last, net.op("Sigmoid", _sliced(net, x, 4 * BINS, 4 * BINS + CLASSES)))


def _reshaped(net: Network, x: str, *shape: int) -> str:
    return net.op("Reshape", x, net.constant(np.int64(shape)))


def _sliced(net: Network, x: str, start: int, stop: int) -> str:
    return net.op("Slice", x, *(net.constant(np.int64([number])) for number in (start, stop, 1)))
