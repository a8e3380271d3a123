"""Seeded graphs that mix sharing, broadcasting, joining and inner outputs, as no hand-written list would."""

import numpy as np
import pytest

from tests.models import check, node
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


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_matches_onnx_runtime(seed, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    graph = RandomGraph(seed)
    check(graph.nodes, graph.inputs, graph.constants, graph.outputs, tolerance=1e-4)
