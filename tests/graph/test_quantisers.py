"""oneDNN's quantisers, alone and among other ops."""

import numpy as np
import pytest

import tilewright as tw
from tests.graph.building import assert_close, call, convolved, f32, graph_of, normal, one_op, run_graph
from tilewright.graph import LogicalTensor, Op


def whole_numbers(*shape):
    """Their sums are exact, so the reference meets the same ties."""
    return np.rint(normal(*shape) * 2)


def steps_of(runs):
    ((compiled, inputs),) = runs
    return [list(step.ops) for step in compiled.explain(inputs).steps]


@pytest.mark.parametrize("kind", ["Convolution", "MatMul"])
@pytest.mark.parametrize(("data_type", "low", "high"), [("s8", -128, 127), ("u8", 0, 255)])
@pytest.mark.parametrize("count", [1, 20])
def test_a_round_trip_through_integers_is_part_of_the_epilogue(kind, data_type, low, high, count):
    x, weights = whole_numbers(1, 5, 5, 6), whole_numbers(1, 1, 6, 20)
    scales, zeros = 2.0 ** (np.arange(count) % 5 - 3), np.arange(count) + 3
    how = {"scales": scales, "zps": zeros, "axis": -1, "qtype": "per_channel" if count > 1 else "per_tensor"}
    graph = graph_of(
        Op(0, kind, [f32(0, x.shape), f32(1, weights.shape, property="constant")], [f32(2)]),
        Op(1, "Quantize", [f32(2)], [LogicalTensor(3, data_type)], **how),
        Op(2, "Dequantize", [LogicalTensor(3, data_type)], [f32(4)], **how),
        Op(3, "Abs", [f32(4)], [f32(5)]),
    )
    levels = np.clip(np.rint(convolved(x, weights, ((0, 0), (0, 0))) / scales + zeros), low, high)
    for policy in ("debug", "fusion"):
        values, runs = run_graph(graph, {0: x, 1: weights}, policy)
        assert np.array_equal(values[5], np.abs((levels - zeros) * scales))
    assert steps_of(runs) == [[kind, "Quantize", "Dequantize", "Abs"]]


def test_an_integer_layer_unpacks_its_weights_once_and_keeps_its_epilogue():
    x, weights = np.abs(whole_numbers(1, 5, 5, 6)).astype(np.uint8), whole_numbers(1, 1, 6, 20).astype(np.int8)
    graph = graph_of(
        Op(0, "Dequantize", [LogicalTensor(0, "u8", x.shape)], [f32(2)], scales=[0.5], zps=[2]),
        Op(1, "Dequantize", [LogicalTensor(1, "s8", weights.shape, property="constant")], [f32(3)], scales=[2.0]),
        Op(2, "Convolution", [f32(2), f32(3)], [f32(4)]),
        Op(3, "ReLU", [f32(4)], [f32(5)]),
        Op(4, "Quantize", [f32(5)], [LogicalTensor(6, "s8")], scales=[0.125], zps=[-5]),
    )
    values, runs = run_graph(graph, {0: x, 1: weights})
    sums = convolved(x - 2.0, weights.astype(np.float64), ((0, 0), (0, 0)))
    assert np.array_equal(values[6], np.minimum(np.maximum(sums, 0) * 8 - 5, 127))
    assert steps_of(runs) == [["Convolution", "ReLU", "Quantize"]]


@pytest.mark.parametrize("property", ["variable", "constant"])
def test_an_int8_layer_takes_scales_by_channel_a_bias_and_a_residual(property):
    x, weights = (whole_numbers(*shape).astype(np.int8) for shape in [(1, 5, 5, 6), (3, 3, 6, 6)])
    bias, scales = whole_numbers(6), 2.0 ** (np.arange(6) % 3 - 2)
    by_channel = {"scales": scales, "qtype": "per_channel", "axis": 3}
    window = {"strides": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}
    graph = graph_of(
        Op(0, "Dequantize", [LogicalTensor(0, "s8", x.shape)], [f32(3)], scales=[0.5], zps=[-3]),
        Op(1, "Dequantize", [LogicalTensor(1, "s8", weights.shape, property=property)], [f32(4)], **by_channel),
        Op(2, "Convolution", [f32(3), f32(4), f32(2, [6], property=property)], [f32(5)], **window),
        Op(3, "Add", [f32(5), f32(3)], [f32(6)]),
        Op(4, "Quantize", [f32(6)], [LogicalTensor(7, "u8")], scales=[0.5], zps=[101]),
    )
    values, runs = run_graph(graph, {0: x, 1: weights, 2: bias})
    floats = (x + 3) * 0.5
    expected = np.rint((convolved(floats, weights * scales) + bias + floats) * 2 + 101).clip(0, 255)
    assert np.abs(values[7] - expected).max() <= 1
    assert steps_of(runs)[-1] == ["Convolution", "Add", "Quantize"]


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_is_refused(scale):
    with pytest.raises(tw.InvalidArgumentError, match="scales is .* must be finite"):
        graph_of(Op(0, "Quantize", [f32(0)], [LogicalTensor(1, "u8")], scales=[scale]))


def test_a_scale_of_zero_saturates_its_own_channel():
    x = np.float32([[4, 1], [-6, -1]])
    attributes = {"scales": [2.0, 0.0], "zps": [0, 0], "qtype": "per_channel"}
    quantise = one_op("Quantize", [LogicalTensor(0, "f32", x.shape)], LogicalTensor(1, "s8"), **attributes)
    assert call(quantise, x).tolist() == [[2, 127], [-3, -128]]


@pytest.mark.parametrize("property", ["variable", "constant"])
@pytest.mark.parametrize(
    ("attributes", "shape", "spread"),
    [
        ({}, (1,), lambda y: y),
        ({"qtype": "per_channel"}, (6,), lambda y: y),
        ({"qtype": "per_channel", "axis": -2}, (4,), lambda y: y[:, None]),
        ({"qtype": "per_group", "group_shape": [1, 3]}, (4, 2), lambda y: y.repeat(3, 1)),
    ],
)
def test_dynamic_dequantize_spreads_its_parameters(property, attributes, shape, spread):
    arrays = [(whole_numbers(4, 6) * 9).astype(np.int8), normal(*shape), np.abs(normal(*shape) * 70).astype(np.uint8)]
    types = ("s8", "f32", "u8")
    inputs = [LogicalTensor(id, types[id], y.shape, property=property) for id, y in enumerate(arrays)]
    x, scales, zeros = (y.astype(np.float64) for y in arrays)
    found = call(one_op("DynamicDequantize", inputs, f32(9), **attributes), *arrays)
    assert_close(found, (x - spread(zeros)) * spread(scales))


def test_a_zero_point_that_float32_cannot_hold_stays_exact():
    compiled = one_op("Dequantize", [LogicalTensor(0, "s8", [1])], f32(9), scales=[1.0], zps=[2**24 + 1])
    assert call(compiled, np.int8([2])) == 1 - 2**24


def test_scales_are_checked_against_a_size_that_execute_binds():
    inputs = [LogicalTensor(0, "s8", [2, None])]
    compiled = one_op("Dequantize", inputs, f32(9), scales=[1.0, 2.0], qtype="per_channel")
    assert call(compiled, np.ones((2, 2), np.int8)).tolist() == [[1, 2], [1, 2]]
    with pytest.raises(tw.InvalidArgumentError, match=r"Dequantize \(op 0\): .* has size 3"):
        call(compiled, np.ones((2, 3), np.int8))
