"""An integer convolution takes Winograd only where its rounding error cannot show."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import models, reference
from tests.quantised import Graph, levels
from tilewright.compiler.passes import optimise
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.ops.integer_products import IntegerProduct

U8, S8 = np.uint8, np.int8
WEIGHTS = (levels(64, 64, 3, 3) // 2).astype(S8)
BRIGHT_PATCH = np.pad(levels(1, 64, 7, 9) | 200, [(0, 0), (0, 0), (7, 16), (9, 12)])
SUMS = reference.conv(BRIGHT_PATCH.astype(float), WEIGHTS, padding=1)
# The largest sum that a filter can make is about 1e7.
COARSE, FINE = 1e4, 1


def convolved(graph, kind="Conv", weights=WEIGHTS, zero=0):
    x = graph.dequantise(graph.input(BRIGHT_PATCH), 1, U8(0))
    return graph.op(kind, [x, graph.dequantise(weights, 1, weights.dtype.type(zero))], SUMS, pads=[1] * 4)


def may_transform(graph, *outputs):
    source = models.build(graph.nodes, graph.inputs, graph.constants, " ".join(y.name for y in outputs), 21)
    program = optimise(import_model(source, Storage(None)).program)
    (product,) = (node.operator for node in program.nodes if isinstance(node.operator, IntegerProduct))
    return not product.needs_exact_sums


def test_sums_that_become_floats_are_exact_beside_a_bright_patch():
    graph = Graph()
    sums = graph.op("ConvInteger", [graph.input(BRIGHT_PATCH), WEIGHTS], None, pads=[1] * 4)
    assert_array_equal(graph.run(graph.op("Cast", [sums], None, to=1)), SUMS)


def test_a_fine_step_gets_exact_sums_beside_a_bright_patch():
    graph = Graph()
    y = graph.quantise(convolved(graph), FINE, U8(0))
    assert_array_equal(graph.run(y), y.value)


@pytest.mark.parametrize("step", [COARSE, FINE])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("weights", "zero"), [(WEIGHTS, 0), (WEIGHTS.astype(U8) + 128, 128)], ids=["int8", "uint8"])
def test_the_step_decides(step, kind, weights, zero):
    graph = Graph()
    assert may_transform(graph, graph.quantise(convolved(graph, kind, weights, zero), step, U8(0))) == (step == COARSE)


@pytest.mark.parametrize(
    ("between", "is_allowed"),
    [("Relu", True), ("LeakyRelu", True), ("HardSwish", True), ("Transpose", True), ("Sqrt", False), ("Sign", False)],
)
def test_only_gentle_ops_may_lie_before_the_quantiser(between, is_allowed):
    graph = Graph()
    y = graph.op(between, [convolved(graph)], SUMS)
    assert may_transform(graph, graph.quantise(y, COARSE, U8(0))) == is_allowed


@pytest.mark.parametrize(("gate", "is_allowed"), [("Sigmoid", True), ("Relu", False)])
def test_silu_is_the_one_gentle_product(gate, is_allowed):
    graph = Graph()
    x = convolved(graph)
    y = graph.op("Mul", [x, graph.op(gate, [x], None)], SUMS)
    assert may_transform(graph, graph.quantise(y, COARSE, U8(0))) == is_allowed


def test_a_result_that_is_also_read_as_floats_is_exact():
    graph = Graph()
    y = convolved(graph)
    assert not may_transform(graph, graph.quantise(y, COARSE, U8(0)), y)
