"""The rounding that ends a quantised layer."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.quantised import Graph, levels

U8, S8 = np.uint8, np.int8


@pytest.mark.parametrize(("scale", "bias"), [(2.0**-6, 1), (1, 1), (2.0**13, 1), (1, 2.0**31), (1, np.inf)])
def test_steps_beyond_the_levels_saturate_whether_or_not_int32_holds_them(target, scale, bias):
    graph = Graph()
    x = graph.dequantise(graph.input(levels(7, 64)), 1, U8(0))
    weights = graph.dequantise(levels(64, 70, dtype=S8) | S8(7), scale, S8(0))
    biases = np.float32([0, bias, -bias, 0, 0] * 14)
    y = graph.op("Gemm", [x, weights, biases], x.value @ weights.value + biases)
    result = graph.quantise(y, 1, U8(100))
    assert_array_equal(graph.run(result), result.value)


def test_floats_that_are_added_to_levels_may_have_any_size(target):
    graph = Graph()
    x = graph.dequantise(graph.input(levels(70)), 1, U8(128))
    floats = graph.input(np.float32([1, 3e9, -3e9, np.inf, -np.inf] * 14))
    result = graph.quantise(graph.op("Add", [x, floats], x.value + floats.value), 2, U8(100))
    assert_array_equal(graph.run(result), result.value)
