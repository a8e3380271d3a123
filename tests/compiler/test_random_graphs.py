"""Seeded graphs that mix sharing, broadcasting, joining and inner outputs, as no hand-written list would."""

import numpy as np
import pytest

from tests.models import check, load, node, steps
from tests.reference import random


class RandomGraph:
    """Every tensor has rank 4, and either the input's map or a map of one pixel."""

    def __init__(self, seed):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        shape = (self.pick([1, 2]), self.pick([1, 3, 16]), self.pick([1, 5]), 7)
        self.inputs = {"x": random(*shape, seed=seed), "z": np.asfortranarray(random(*shape, seed=seed + 1))}
        self.shapes = dict.fromkeys(self.inputs, shape)
        moves = [self.conv, self.relu, self.binary, self.binary, self.norm, self.concat, self.pool, self.mean]
        for number in range(10):
            x = self.pick(list(self.shapes)[-3:])
            kind, inputs, attributes, self.shapes[f"t{number}"] = self.pick(moves)(x, self.shapes[x])
            self.nodes.append(node(kind, " ".join(inputs), f"t{number}", **attributes))
        self.outputs = " ".join(sorted({"t9", self.pick(list(self.shapes)[2:]), self.pick(list(self.shapes)[-3:])}))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value.astype(np.float32)
        return name

    def conv(self, x, shape):
        channels, taps = self.pick([shape[1], 16]), self.pick([1, 3])
        weights = self.rng.standard_normal((channels, shape[1], taps, taps)) / (taps * shape[1] ** 0.5)
        inputs = [x, self.constant(weights), self.constant(self.rng.standard_normal(channels))]
        return "Conv", inputs, {"pads": [taps // 2] * 4}, (shape[0], channels, *shape[2:])

    def relu(self, x, shape):
        return "Relu", [x], {}, shape

    def binary(self, x, shape):
        fitting = [y for y, other in self.shapes.items() if all(a == b or 1 in (a, b) for a, b in zip(shape, other))]
        if self.rng.random() < 0.3:
            y = self.constant(self.rng.standard_normal([self.pick([1, size]) for size in shape]))
        else:
            shape = np.broadcast_shapes(shape, self.shapes[y := self.pick(fitting)])
        return self.pick(["Add", "Add", "Mul"]), self.pick([[x, y], [y, x]]), {}, shape

    def norm(self, x, shape):
        vectors = [self.constant(self.rng.uniform(0.5, 1.5, shape[1])) for _ in range(4)]
        return "BatchNormalization", [x, *vectors], {}, shape

    def concat(self, x, shape):
        axis = self.pick([0, 1, 1, 1])
        rest = {y: other[:axis] + other[axis + 1 :] for y, other in self.shapes.items()}
        parts = [x, *(self.pick([y for y in rest if rest[y] == rest[x]]) for _ in range(self.pick([1, 2])))]
        size = sum(self.shapes[part][axis] for part in parts)
        return "Concat", parts[:: self.pick([1, -1])], {"axis": axis}, (*shape[:axis], size, *shape[axis + 1 :])

    def pool(self, x, shape):
        return self.pick(["MaxPool", "AveragePool"]), [x], {"kernel_shape": [3, 3], "pads": [1] * 4}, shape

    def mean(self, x, shape):
        return "GlobalAveragePool", [x], {}, (*shape[:2], 1, 1)


class RandomNetwork(RandomGraph):
    """Moves of several nodes: views, resizing, norms, and the patterns that passes rewrite and that run in bands."""

    def __init__(self, seed, size=(6, 7), moves=None):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.inputs = {"x": random(self.pick([1, 2]), self.pick([4, 16]), *size, seed=seed)}
        self.shapes = {"x": self.inputs["x"].shape}
        moves = moves or [*self.OWN_MOVES, "conv", "binary", "binary", "norm", "concat", "pool"]
        for number in range(6):
            x = self.pick(list(self.shapes)[-2:])
            move = getattr(self, self.pick(moves))
            kind, inputs, attributes, self.shapes[f"t{number}"] = move(x, self.shapes[x])
            self.nodes.append(node(kind, " ".join(inputs), f"t{number}", **attributes))
        self.outputs = " ".join(sorted({"t5", self.pick(list(self.shapes)[1:])}))

    OWN_MOVES = "block split slice transpose shuffle resize statistics layer_norm softmax swish padded pruned".split()

    def add(self, kind, *inputs, **attributes):
        self.nodes.append(node(kind, " ".join(inputs), name := f"i{len(self.nodes)}", **attributes))
        return name

    def integers(self, *values):
        self.constants[name := f"c{len(self.constants)}"] = np.array(values, np.int64)
        return name

    def weights(self, *shape):
        return self.constant(self.rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5)

    def block(self, x, shape):
        """MobileNet's inverted residual."""
        wide, stride = 96, self.pick([1, 1, 2])
        x = self.add("Relu", self.add("Conv", x, self.weights(wide, shape[1], 1, 1)))
        x = self.add("Conv", x, self.weights(wide, 1, 3, 3), group=wide, pads=[1] * 4, strides=[stride] * 2)
        size = [-(-n // stride) for n in shape[2:]]
        return "Conv", [self.add("Relu", x), self.weights(16, wide, 1, 1)], {}, (shape[0], 16, *size)

    def split(self, x, shape):
        """A cross-stage block: one part is changed, and the parts are joined again."""
        axis = self.pick([1, 1, 3])
        if shape[axis] < 2:
            return self.relu(x, shape)
        cut, (a, b) = self.rng.integers(1, shape[axis]), (f"{side}{len(self.nodes)}" for side in "ab")
        self.nodes.append(node("Split", f"{x} {self.integers(cut, shape[axis] - cut)}", f"{a} {b}", axis=axis))
        return "Concat", self.pick([[a, b], [self.add("Tanh", b), a]]), {"axis": axis}, shape

    def slice(self, x, shape):
        axis, (start, end, step) = self.pick([1, 2, 3]), self.pick([(0, 999, 2), (-1, -999, -1), (-3, 999, 1)])
        size = len(range(shape[axis])[start:end:step])
        return (
            "Slice",
            [x, *map(self.integers, (start, end, axis, step))],
            {},
            (*shape[:axis], size, *shape[axis + 1 :]),
        )

    def transpose(self, x, shape):
        order = self.pick([[0, 1, 3, 2], [0, 2, 3, 1], [0, 3, 1, 2]])
        return "Transpose", [x], {"perm": order}, tuple(shape[axis] for axis in order)

    def shuffle(self, x, shape):
        halves = self.add("Reshape", x, self.integers(shape[0], 2 - shape[1] % 2, -1, *shape[2:]))
        return "Reshape", [self.add("Transpose", halves, perm=[0, 2, 1, 3, 4]), self.add("Shape", x)], {}, shape

    def resize(self, x, shape):
        shape = (*shape[:2], *self.pick([(6, 7), (2 * shape[2], 2 * shape[3])]))
        # Nearest has ties at other ratios, where either neighbour is right.
        mode = "linear" if shape[2:] == (6, 7) else self.pick(["nearest", "linear", "cubic"])
        return "Resize", [x, "_", "_", self.integers(*shape)], {"mode": mode}, shape

    def statistics(self, x, shape):
        kind, length = self.pick([("InstanceNormalization", shape[1]), ("LayerNormalization", shape[3])])
        return kind, [x, self.weights(length), self.weights(length)], {"epsilon": 0.1}, shape

    def layer_norm(self, x, shape):
        axes = self.integers(self.pick([1, -1]))
        centred = self.add("Sub", x, self.add("ReduceMean", x, axes))
        variance = self.add("ReduceMean", self.add("Pow", centred, self.constant(np.array(2))), axes)
        return "Div", [centred, self.add("Sqrt", self.add("Add", variance, self.constant(np.array(0.1))))], {}, shape

    def softmax(self, x, shape):
        axes = self.integers(self.pick([1, -1]))
        powers = self.add("Exp", self.add("Sub", x, self.add("ReduceMax", x, axes)))
        return "Div", [powers, self.add("ReduceSum", powers, axes)], {}, shape

    def swish(self, x, shape):
        """Written twice, for twins to be merged."""
        gate = self.pick(["Sigmoid", "HardSigmoid"])
        return "Add", [self.add("Mul", x, self.add(gate, self.add("Identity", x))) for _ in range(2)], {}, shape

    def padded(self, x, shape):
        x = self.add("Pad", x, self.integers(0, 0, 2, 1, 0, 0, 0, 1), mode=self.pick(["constant", "constant", "edge"]))
        return self.norm(self.add("Conv", x, self.weights(shape[1], shape[1], 3, 3)), shape)

    def pruned(self, x, shape):
        """Half of the channels between two layers are zero."""
        self.constants[first := self.weights(32, shape[1], 1, 1)][::2] = 0
        return "Conv", [self.add("Relu", self.add("Conv", x, first)), self.weights(shape[1], 32, 1, 1)], {}, shape


@pytest.mark.parametrize("seed", range(24))
def test_a_random_network_matches_onnx_runtime_on_any_number_of_threads(seed, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", str(seed % 2))
    check_threaded(RandomNetwork(seed, size=(18, 23)))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_network_of_large_maps_runs_in_bands(seed):
    graph = RandomNetwork(seed, size=(130, 141), moves=["block", "block", "block", "binary", "split"])
    model = check_threaded(graph)
    assert any(step.count("Convolution") > 1 for step in steps(model, *graph.inputs.values()))


def check_threaded(graph):
    arguments = (graph.nodes, graph.inputs, graph.constants, graph.outputs)
    model = check(*arguments, tolerance=1e-4, threads=3)
    np.testing.assert_equal(model.run(graph.inputs), load(*arguments, threads=1).run(graph.inputs))
    return model


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_matches_onnx_runtime(seed, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    graph = RandomGraph(seed)
    check(graph.nodes, graph.inputs, graph.constants, graph.outputs, tolerance=1e-4)
