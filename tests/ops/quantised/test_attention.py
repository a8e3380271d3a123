"""Attention between quantisers, against ONNX's definitions in float64."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import softmax

from tests import models
from tests.quantised import Graph, assert_within_a_step, levels

U8, S8 = np.uint8, np.int8
ZEROS = U8([131, 120, 0, 77])  # Of the queries, the keys, the weights and the values.


def heads(graph, shape, zero, order, seed):
    """An input [batch, token, head, channel], transposed."""
    x = graph.dequantise(graph.input(levels(*shape, dtype=zero.dtype, seed=seed)), 1 / 64, zero)
    return graph.round_trip(graph.op("Transpose", [x], x.value.transpose(order), perm=order), 1 / 64, zero)


def attention(graph, sizes, zeros=ZEROS, mask=None, flattens=False):
    queries, keys, depth, channels = sizes
    q = heads(graph, (2, queries, 3, depth), zeros[0], [0, 2, 1, 3], 0)
    k = heads(graph, (2, keys, 3, depth), zeros[1], [0, 2, 3, 1], 1)
    v = heads(graph, (2, keys, 3, channels), zeros[3], [0, 2, 1, 3], 2)
    scores = graph.round_trip(graph.op("MatMul", [q, k], q.value @ k.value), 1 / 4, U8(141))
    if mask is not None:
        scores = graph.op("Add", [scores, graph.input(mask)], scores.value + mask)
    shape = scores.value.shape
    if flattens:
        scores = graph.op("Flatten", [scores], scores.value.reshape(-1, keys), axis=3)
    with np.errstate(invalid="ignore"):
        # NaN quantises to the lowest level.
        weights = graph.op("Softmax", [scores], np.nan_to_num(softmax(scores.value, -1), nan=-9))
    if flattens:
        weights = graph.op("Reshape", [weights, np.array(shape)], weights.value.reshape(shape))
    weights = graph.round_trip(weights, 1 / 253, zeros[2])
    result = graph.quantise(graph.op("MatMul", [weights, v], weights.value @ v.value), 0.0311, U8(101))
    return graph.op("Transpose", [result], result.value.transpose(0, 2, 1, 3), perm=[0, 2, 1, 3])


def check_is_one_step(graph, result):
    model = graph.load(result)
    assert_within_a_step(model(*graph.inputs.values()), result.value)
    (step,) = (step for step in models.steps(model, *graph.inputs.values()) if "MatMul" in step or "SoftMax" in step)
    assert step.count("MatMul") == 2 and step.endswith("QuantizeLinear")


def test_ragged_sizes(target):
    for sizes in [(37, 45, 15, 21), (33, 1, 70, 21), (65, 8, 1, 21)]:
        graph = Graph()
        check_is_one_step(graph, attention(graph, sizes))


def test_a_left_operand_of_signed_bytes(signed_bytes):
    graph = Graph()
    check_is_one_step(graph, attention(graph, (7, 45, 15, 21), U8([3, 250, 2, 77])))


@pytest.mark.parametrize("zeros", [(0, 255, 3, 255), (255, 0, 1, 0), (128, 128, 0, 128)])
@pytest.mark.parametrize("dtype", [U8, S8])
def test_any_zero_points(dtype, zeros):
    graph = Graph()
    zeros = [dtype(zero - (128 if dtype is S8 else 0)) for zero in zeros]
    check_is_one_step(graph, attention(graph, (5, 30, 4, 64), zeros))


@pytest.mark.parametrize("shape", [(2, 1, 1, 30), (19, 30)])
def test_a_mask_may_hide_keys_or_whole_rows(shape):
    mask = np.where(levels(*shape) < 90, -np.inf, 0).astype(np.float32)
    mask[1] = -np.inf
    graph = Graph()
    check_is_one_step(graph, attention(graph, (19, 30, 8, 16), (U8(128), U8(128), U8(2), U8(100)), mask))


def test_a_softmax_may_be_flattened_as_onnxs_version_converter_leaves_it():
    graph = Graph()
    check_is_one_step(graph, attention(graph, (5, 30, 4, 64), flattens=True))


def test_open_sizes_and_threads_give_the_same_bits():
    graph = Graph()
    result = attention(graph, (70, 200, 32, 32))
    alone = graph.run(result, threads=1, fixed=True)
    assert_array_equal(graph.run(result, threads=2), alone)
    assert_within_a_step(alone, result.value)


def test_weights_that_are_also_an_output_leave_the_products_apart():
    graph = Graph()
    result = attention(graph, (5, 9, 8, 16))
    (softmax_node,) = (node for node in graph.nodes if node.op_type == "Softmax")
    model = graph.load(result, result._replace(name=softmax_node.output[0]))
    found, weights = model(*graph.inputs.values())
    assert_within_a_step(found, result.value)
    np.testing.assert_allclose(weights.sum(-1), 1, rtol=1e-5)
