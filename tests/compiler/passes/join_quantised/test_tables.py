"""Chains of ops on one byte, which become one table."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.models import steps
from tests.quantised import Graph, assert_within_a_step, levels

U8, S8 = np.uint8, np.int8


def number(graph, value, shape):
    """A constant as the quantising tool writes it: a level and a scale."""
    return graph.dequantise(np.full(shape, 64, S8), value / 64, S8(0))


def spelled_out_hardswish(graph, x, shape):
    """PP-OCRv4's scale, shift and HardSwish, each piece with a quantiser. Powers of two keep float32 exact."""
    scale, shift, three = (number(graph, value, shape) for value in (0.75, 0.5, 3))
    x = graph.round_trip(graph.op("Mul", [scale, x], scale.value * x.value), 1 / 16, S8(-9))
    x = graph.round_trip(graph.op("Add", [x, shift], x.value + shift.value), 1 / 8, S8(4))
    gate = graph.op("Add", [x, three], x.value + three.value)
    gate = graph.round_trip(
        graph.op("Clip", [gate, np.float32(0), np.float32(6)], gate.value.clip(0, 6)), 1 / 32, U8(0)
    )
    x = graph.round_trip(graph.op("Mul", [x, gate], x.value * gate.value), 1 / 4, U8(11))
    return graph.quantise(graph.op("Div", [x, np.full(shape, 8, np.float32)], x.value / 8), 1 / 16, U8(5))


def every_level(graph):
    return graph.dequantise(graph.input(np.arange(256, dtype=U8).reshape(4, 64)), 1 / 16, U8(101))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1)])
def test_a_chain_is_one_table_that_keeps_each_rounding_and_the_rank(shape):
    graph = Graph()
    result = spelled_out_hardswish(graph, every_level(graph), shape)
    assert_array_equal(graph.run(result), result.value, strict=True)
    assert graph.optimised(result) == ["LookUp"]


def test_a_table_survives_in_a_compiled_file(tmp_path):
    graph = Graph()
    result = spelled_out_hardswish(graph, every_level(graph), (1,))
    graph.load(result, fixed=True).save(tmp_path / "chain.tw")
    assert_array_equal(tw.load(tmp_path / "chain.tw", jit=False)(*graph.inputs.values()), result.value)


def test_a_chain_that_changes_no_level_is_dropped():
    graph = Graph()
    x = every_level(graph)
    half = graph.round_trip(graph.op("Mul", [x, np.float32(0.5)], x.value / 2), 1 / 32, U8(101))
    assert_array_equal(graph.run(half), half.value)
    assert graph.optimised(half) == ["DequantizeLinear"]


def test_a_chain_starts_again_at_levels_that_are_stored():
    graph = Graph()
    weights = graph.dequantise(levels(64, 19, dtype=S8), 1 / 4096, S8(0))
    x = every_level(graph)
    x = graph.round_trip(graph.op("MatMul", [x, weights], x.value @ weights.value), 1 / 64, U8(128))
    first = spelled_out_hardswish(graph, x, ())
    second = spelled_out_hardswish(graph, graph.dequantise(first, 1 / 16, U8(5)), ())
    model = graph.load(first, second)
    for found, expected in zip(model(*graph.inputs.values()), (first, second)):
        assert_array_equal(found, expected.value)
    product, _ = steps(model, *graph.inputs.values())
    assert "Divide" in product


def test_a_scale_for_each_channel_is_one_multiply_add_before_the_table():
    graph = Graph()
    x = every_level(graph)
    scales = graph.dequantise(levels(64, dtype=S8), 0.013, S8(0))
    x = graph.round_trip(graph.op("Mul", [x, scales], x.value * scales.value), 0.0713, U8(128))
    result = graph.quantise(graph.op("Tanh", [x], np.tanh(x.value)), 1 / 64, U8(128))
    assert_within_a_step(graph.run(result), result.value)
    assert graph.optimised(result) == ["MultiplyAdd", "RoundToLevels", "LookUp"]


@pytest.mark.parametrize(("kind", "function", "is_table"), [("Abs", np.abs, True), ("Sqrt", np.sqrt, False)])
def test_a_chain_takes_in_the_quantiser_after_a_max_pool_unless_it_gives_nan(kind, function, is_table):
    graph = Graph()
    x = graph.dequantise(graph.input(levels(2, 19, 6)), 1 / 16, U8(40))
    with np.errstate(invalid="ignore"):
        y = graph.op(kind, [x], function(x.value))
    # NaN passes the pool, and quantises to the lowest level.
    largest = np.nan_to_num(y.value.reshape(2, 19, 3, 2).max(-1), nan=-9)
    result = graph.quantise(graph.op("MaxPool", [y], largest, kernel_shape=[2], strides=[2]), 1 / 8, U8(3))
    assert_array_equal(graph.run(result), result.value)
    assert (graph.optimised(result) == ["LookUp", "MaxPool"]) == is_table
