"""Builds quantised graphs, and their values by ONNX's definitions. The values share no code with the product.

Sums of levels are whole numbers below 2^53, so float64 holds them exactly.
"""

from typing import NamedTuple

import numpy as np

from tests import models
from tilewright.compiler.passes import optimise
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage


def levels(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def quantise(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / np.float64(scale)) + zero, limits.min, limits.max).astype(zero.dtype)


def dequantise(x, scale, zero, axis=None):
    shape = () if axis is None else (-1, *(1,) * (x.ndim - 1 - axis % x.ndim))
    return (x.astype(np.float64) - np.reshape(zero, shape)) * np.reshape(scale, shape).astype(np.float64)


def assert_within_a_step(found, expected):
    """Only a value next to a tie may round the other way, so nearly all must be equal."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    steps = np.abs(found.astype(int) - expected)
    assert steps.max() <= 1 and steps.mean() < 0.01


class Known(NamedTuple):
    name: str
    value: np.ndarray


class Graph:
    """Each method adds nodes, and gives their result with its exact value."""

    def __init__(self):
        self.nodes, self.inputs, self.constants = [], {}, {}

    def input(self, value):
        self.inputs[name := f"x{len(self.inputs)}"] = value
        return Known(name, value)

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return Known(name, value)

    def op(self, kind, inputs, value, **attributes):
        """An input is a result of this graph, a new constant, or None."""
        names = ["_" if x is None else (x if isinstance(x, Known) else self.constant(x)).name for x in inputs]
        self.nodes.append(models.node(kind, " ".join(names), name := f"t{len(self.nodes)}", **attributes))
        return Known(name, value)

    def quantise(self, x, scale, zero):
        return self.op("QuantizeLinear", [x, np.float32(scale), zero], quantise(x.value, np.float32(scale), zero))

    def dequantise(self, x, scale, zero, axis=None):
        x, scale = x if isinstance(x, Known) else self.constant(x), np.float32(scale)
        attributes = {} if axis is None else {"axis": axis}
        return self.op("DequantizeLinear", [x, scale, zero], dequantise(x.value, scale, zero, axis), **attributes)

    def round_trip(self, x, scale, zero):
        return self.dequantise(self.quantise(x, scale, zero), scale, zero)

    def load(self, *outputs, **options):
        return models.load(self.nodes, self.inputs, self.constants, " ".join(y.name for y in outputs), 21, **options)

    def run(self, output, **options):
        return self.load(output, **options)(*self.inputs.values())

    def onnx_runtime(self, output):
        source = models.build(self.nodes, self.inputs, self.constants, output.name, 21)
        return models.onnx_runtime(source, self.inputs)[output.name]

    def optimised(self, *outputs):
        """The operators' names after the passes."""
        source = models.build(self.nodes, self.inputs, self.constants, " ".join(y.name for y in outputs), 21)
        program = optimise(import_model(source, Storage(None)).program)
        return [type(node.operator).__name__ for node in program.nodes]
