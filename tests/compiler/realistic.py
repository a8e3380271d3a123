"""Seeded networks of the blocks that real models are made of, with the shape arithmetic that exporters write."""

import numpy as np

from tests.models import build, node

LONGEST = 512
"""The most pixels or time steps that a table of positions covers."""


class Network:
    """Blocks take a tensor's name and give another. Every tensor between them has `channels` on axis 1."""

    rank: int
    blocks: list[str]

    def __init__(self, seed):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.channels, self.in_channels = self.pick([16, 24, 32]), self.pick([1, 3, 8])
        x = self.activation(self.conv("x", self.channels, 3, stride=2, channels=self.in_channels))
        for block in self.rng.permutation(self.blocks):
            x = getattr(self, block)(x)
        pooled = self.op("Flatten", self.op("GlobalAveragePool", x))
        self.nodes.append(node("Gemm", f"{pooled} {self.weights(10, self.channels)}", "scores", transB=1))
        self.nodes.append(node("Identity", self.conv(x, 4, 1), "map"))
        self.model = build(self.nodes, self.inputs((1,) * (1 + self.rank)), self.constants, "scores map")

    def inputs(self, size):
        """The inputs for a batch and a size."""
        shape = (size[0], self.in_channels, *size[1:])
        return {"x": np.random.default_rng(size).standard_normal(shape, np.float32)}

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def op(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, " ".join(inputs), name := f"t{len(self.nodes)}", **attributes))
        return name

    def constant(self, value, dtype=np.float32):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value, dtype)
        return name

    def integers(self, *values):
        return self.constant(values, np.int64)

    def weights(self, *shape):
        return self.constant(self.rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5)

    def vector(self):
        return self.constant(self.rng.uniform(0.5, 1.5, self.channels))

    def conv(self, x, out_channels, taps, *, channels=None, stride=1, dilation=1, groups=1):
        weights = self.weights(out_channels, (channels or self.channels) // groups, *[taps] * self.rank)
        window = {"strides": [stride] * self.rank, "dilations": [dilation] * self.rank}
        pads = [taps // 2 * dilation] * (2 * self.rank)
        return self.op("Conv", x, weights, self.weights(out_channels), pads=pads, group=groups, **window)

    def activation(self, x):
        kind = self.pick(["Relu", "HardSwish", "Swish"])
        return self.op("Mul", x, self.op("Sigmoid", x)) if kind == "Swish" else self.op(kind, x)

    def as_tokens(self, x):
        """[batch, pixel, channel]."""
        return self.op("Transpose", self.op("Reshape", x, self.integers(0, self.channels, -1)), perm=[0, 2, 1])

    def as_map(self, tokens, like):
        return self.op("Reshape", self.op("Transpose", tokens, perm=[0, 2, 1]), self.op("Shape", like))

    def first_rows(self, table, tokens, axes=(0,)):
        """As many of the table's rows as there are tokens."""
        lengths = self.op("Gather", self.op("Shape", tokens), self.integers(*[1] * len(axes)))
        return self.op("Slice", table, self.integers(*[0] * len(axes)), lengths, self.integers(*axes))

    def residual(self, x):
        inner = self.conv(x, self.channels, 3, dilation=self.pick([1, 1, 2]))
        inner = self.op("Relu", self.op("BatchNormalization", inner, *(self.vector() for _ in range(4))))
        return self.op("Relu", self.op("Add", self.conv(inner, self.channels, 3), x))

    def inverted_residual(self, x):
        wide = 4 * self.channels
        inner = self.activation(self.conv(x, wide, 1))
        inner = self.activation(self.conv(inner, wide, self.pick([3, 5]), channels=wide, groups=wide))
        return self.op("Add", self.conv(inner, self.channels, 1, channels=wide), x)

    def squeeze_and_excite(self, x):
        squeezed = self.op("Relu", self.conv(self.op("GlobalAveragePool", x), 8, 1))
        return self.op("Mul", x, self.op("HardSigmoid", self.conv(squeezed, self.channels, 1, channels=8)))

    def cross_stage(self, x):
        half, parts = self.channels // 2, [f"{side}{len(self.nodes)}" for side in "ab"]
        self.nodes.append(node("Split", x, " ".join(parts), axis=1, num_outputs=2))
        joined = self.op("Concat", *parts, self.activation(self.conv(parts[1], half, 3, channels=half)), axis=1)
        return self.conv(joined, self.channels, 1, channels=3 * half)

    def pyramid(self, x):
        """Down, and up again to the size of the skipped map."""
        window = {"kernel_shape": [3] * self.rank, "strides": [2] * self.rank, "pads": [1] * (2 * self.rank)}
        small = self.conv(self.op(self.pick(["MaxPool", "AveragePool"]), x, **window), self.channels, 3)
        large = self.op("Resize", small, "_", "_", self.op("Shape", x), mode="linear")
        return self.conv(self.op("Concat", x, large, axis=1), self.channels, 1, channels=2 * self.channels)

    def upsample(self, x):
        """Twice the size, and down again."""
        if self.pick([True, False]):
            weights = self.weights(self.channels, self.channels, *[4] * self.rank)
            x = self.op("ConvTranspose", x, weights, strides=[2] * self.rank, pads=[1] * (2 * self.rank))
        else:
            x = self.op("Resize", x, "_", self.constant([1, 1, *[2] * self.rank]), mode="nearest")
        return self.conv(self.activation(x), self.channels, 3, stride=2)

    def style(self, x):
        """A block of style transfer: padded with its own edge, and normalised by its own statistics."""
        padded = self.op("Pad", x, self.integers(*[0, 0, *[1] * self.rank] * 2), mode="edge")
        inner = self.op("Conv", padded, self.weights(self.channels, self.channels, *[3] * self.rank))
        return self.op("Add", self.op("InstanceNormalization", inner, self.vector(), self.vector(), epsilon=0.01), x)

    def attention(self, x, is_causal=False):
        tokens = self.as_tokens(x)
        tokens = self.op("Add", tokens, self.first_rows(self.weights(LONGEST, self.channels), tokens))
        normed = self.op("LayerNormalization", tokens, self.vector(), self.vector())

        def heads(order):
            projected = self.op("MatMul", normed, self.weights(self.channels, self.channels))
            return self.op("Transpose", self.op("Reshape", projected, self.integers(0, 0, 2, -1)), perm=order)

        scores = self.op("Mul", self.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), self.constant(0.25))
        if is_causal:
            mask = self.constant(np.triu(np.full((LONGEST, LONGEST), -1e4), 1))
            scores = self.op("Add", scores, self.first_rows(mask, tokens, axes=(0, 1)))
        mixed = self.op("MatMul", self.op("Softmax", scores), heads([0, 2, 1, 3]))
        mixed = self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), self.integers(0, 0, -1))
        return self.as_map(self.op("Add", tokens, mixed), x)


class ImageNetwork(Network):
    rank = 2
    blocks = "residual inverted_residual squeeze_and_excite cross_stage pyramid upsample style attention".split()


class SoundNetwork(Network):
    rank = 1
    blocks = "residual recurrent causal_attention upsample gated inverted_residual pyramid token_mixer".split()

    def causal_attention(self, x):
        return self.attention(x, is_causal=True)

    def gated(self, x):
        tanh, gate = (self.conv(x, self.channels, 5, dilation=3) for _ in range(2))
        return self.op("Add", self.op("Mul", self.op("Tanh", tanh), self.op("Sigmoid", gate)), x)

    def recurrent(self, x):
        (kind, gates), units = self.pick([("LSTM", 4), ("GRU", 3)]), self.channels // 2
        weights = (self.weights(2, gates * units, depth) for depth in (self.channels, units))
        times_first = self.op("Transpose", x, perm=[2, 0, 1])
        y = self.op(kind, times_first, *weights, hidden_size=units, direction="bidirectional")
        return self.op("Reshape", self.op("Transpose", y, perm=[2, 1, 3, 0]), self.op("Shape", x))

    def token_mixer(self, x):
        """A product with a constant that is cut to the input's length."""
        table = self.first_rows(self.weights(LONGEST, LONGEST), self.as_tokens(x), axes=(0, 1))
        return self.op("Add", self.op("MatMul", x, self.op("Transpose", table)), x)
