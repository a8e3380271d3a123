"""A small builder of ONNX networks with seeded weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Network:
    """A graph under construction. Each layer takes and returns tensor names, starting from `INPUT`."""

    INPUT = "x"

    def __init__(self, shape: tuple[int, ...], sparsity: float = 0.0, width: float = 1) -> None:
        self.width = width
        self.shape = shape
        self.rank = len(shape) - 2
        self.sparsity = sparsity
        self.random = np.random.default_rng(0)
        self.channels = {self.INPUT: shape[1]}
        self._nodes: list[NodeProto] = []
        self._weights: list[TensorProto] = []

    def constant(self, array: ArrayLike) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self._weights)}"))
        return self._weights[-1].name

    def normal(self, shape: int | tuple[int, ...], deviation: float) -> str:
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(deviation))

    def wide(self, channels: int) -> int:
        """A layer's channels in this network."""
        return round(channels * self.width)

    def op(self, kind: str, *inputs: str, channels: int | None = None, **attributes: Any) -> str:
        output = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        self.channels[output] = channels or self.channels[inputs[0]]
        return output

    def conv(
        self,
        x: str,
        out_channels: int,
        size: int = 3,
        stride: int = 1,
        groups: int = 1,
        activation: str | None = "Relu",
        gain: float = 1.0,
    ) -> str:
        in_channels = self.channels[x] // groups
        weight = self.random.standard_normal((out_channels, in_channels, *[size] * self.rank), np.float32)
        # Pruned networks keep their stem and their depthwise layers dense.
        if self.sparsity and in_channels > 3:
            weight *= (self.random.random(weight.shape) > self.sparsity) / np.float32((1 - self.sparsity) ** 0.5)
        # He's scaling keeps the values near unit variance at every depth.
        weight *= np.float32(gain * (2 / (in_channels * size**self.rank)) ** 0.5)
        y = self.op(
            "Conv",
            x,
            self.constant(weight),
            self.normal(out_channels, 0.1),
            channels=out_channels,
            kernel_shape=[size] * self.rank,
            pads=[size // 2] * 2 * self.rank,
            strides=[stride] * self.rank,
            group=groups,
        )
        return self._activate(y, activation) if activation else y

    def depthwise(self, x: str, stride: int, activation: str = "Relu") -> str:
        return self.conv(x, self.channels[x], 3, stride, self.channels[x], activation)

    def upsample(self, x: str, out_channels: int) -> str:
        twos = [2] * self.rank
        weight = self.normal((self.channels[x], out_channels, *twos), self.channels[x] ** -0.5)
        return self.op("ConvTranspose", x, weight, channels=out_channels, strides=twos, kernel_shape=twos)

    def pool(self, x: str, size: int = 2, padding: int = 0) -> str:
        return self.op("MaxPool", x, kernel_shape=[size, size], strides=[2, 2], pads=[padding] * 4)

    def concat(self, *parts: str) -> str:
        return self.op("Concat", *parts, axis=1, channels=sum(self.channels[part] for part in parts))

    def halve(self, x: str) -> list[str]:
        halves = [x + "a", x + "b"]
        self._nodes.append(helper.make_node("Split", [x], halves, axis=1))
        self.channels.update(dict.fromkeys(halves, self.channels[x] // 2))
        return halves

    def classify(self, x: str, classes: int = 1000) -> str:
        features = self.op("Flatten", self.op("GlobalAveragePool", x))
        weight = self.normal((classes, self.channels[x]), self.channels[x] ** -0.5)
        return self.op("Gemm", features, weight, self.normal(classes, 0.1), channels=classes, transB=1)

    def serialize(self, output: str, opset: int = 17) -> bytes:
        graph = helper.make_graph(
            self._nodes,
            "net",
            [helper.make_tensor_value_info(self.INPUT, TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
            self._weights,
        )
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        ).SerializeToString()

    def _activate(self, x: str, activation: str) -> str:
        """Write the activation as exporters do: ONNX has no single op for ReLU6 or SiLU at this opset."""
        if activation == "Relu6":
            return self.op("Clip", x, self.constant(np.float32(0)), self.constant(np.float32(6)))
        if activation == "SiLU":
            return self.op("Mul", x, self.op("Sigmoid", x))
        return self.op(activation, x)
