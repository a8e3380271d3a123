"""For detectors that sample their maps at learned places: a deformable CenterNet, and how to compare RT-DETRs."""

import numpy as np

from zoo.network import Network


def in_order_of(expected: list[np.ndarray], outputs: list[np.ndarray]) -> list[np.ndarray]:
    """RT-DETR's outputs with its queries in the order of `expected`. Two whose scores nearly tie may change places."""
    theirs = expected[1][0]
    ours = outputs[1][0]
    order = np.abs(theirs[:, None] - ours).max(axis=2).argmin(axis=1)
    return [y[:, order] for y in outputs] if len(set(order)) == len(order) else outputs


def deformable_centernet(side: int = 512, width: float = 1) -> bytes:
    """CenterNet's heat map on ResNet-18, whose three upsampling stages each start with a modulated DeformConv."""
    net = Network((1, 3, side, side), width=width)
    x = net.pool(net.conv(net.INPUT, net.wide(64), 7, 2), 3, 1)
    for stage in range(4):
        for block in range(2):
            channels = net.wide(64 << stage)
            stride = 2 if stage and not block else 1
            body = net.conv(net.conv(x, channels, 3, stride), channels, activation=None, gain=0.5)
            shortcut = x if stride == 1 else net.conv(x, channels, 1, stride, activation=None, gain=0.7)
            x = net.op("Relu", net.op("Add", body, shortcut))
    for channels in map(net.wide, (256, 128, 64)):
        offsets = net.conv(x, 18, activation=None, gain=0.2)
        mask = net.conv(x, 9, activation="Sigmoid")
        weights = net.normal((channels, net.channels[x], 3, 3), net.channels[x] ** -0.5)
        x = net.op("DeformConv", x, weights, offsets, net.normal(channels, 0.1), mask, channels=channels, pads=[1] * 4)
        x = net.op("Relu", net.upsample(net.op("Relu", x), channels))
    return net.serialize(net.conv(net.conv(x, net.wide(64)), 80, 1, activation=None), opset=19)
