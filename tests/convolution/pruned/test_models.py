"""Pruned ONNX models: their steps, sparse initializers, and the channels that are removed."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.convolution.pruned.weights import pruned
from tests.models import build, check, load, node
from tests.reference import assert_close, random


def steps_of(model, x):
    return model._runner.traced([x], {})[1]


def test_a_run_of_pruned_layers_keeps_one_layout(target):
    nodes = [
        node("Conv", "x a bias", "t1"),
        node("Relu", "t1", "t2"),
        node("Conv", "t2 d", "t3", group=128, pads=[1] * 4),
        node("Conv", "t3 b", "t4"),
        node("Add", "t4 t2", "t5"),
        node("MaxPool", "t5", "t6", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "t6 c", "y", pads=[1] * 4),
    ]
    constants = {
        "a": pruned(128, 128, 1, 1),
        "bias": random(128),
        "d": random(128, 1, 3, 3),
        "b": pruned(128, 128, 1, 1, seed=1),
        "c": pruned(64, 128, 3, 3, zeros=0.97),
    }
    x = random(1, 128, 48, 48)
    algorithms = [step.algorithm for step in steps_of(check(nodes, {"x": x}, constants), x)]
    assert algorithms == ["reorder", "pruned", "depthwise", "pruned", "pool", "pruned", "reorder"]


@pytest.mark.parametrize("transposed", [0, 1])
def test_matrix_products(transposed):
    x, weight = random(64, 200), pruned(200, 150)
    nodes = [node("Gemm", "x w b", "t", transB=transposed), node("Relu", "t")]
    constants = {"w": weight.T.copy() if transposed else weight, "b": random(150)}
    assert [step.algorithm for step in steps_of(check(nodes, {"x": x}, constants), x)] == ["pruned"]
    assert [step.algorithm for step in steps_of(check(nodes, {"x": x}, constants, exact=True), x)] == ["gemm"]


@pytest.mark.parametrize(("x", "weight"), [((2, 32, 200), (200, 150)), ((200,), (200, 150)), ((64, 200), (200,))])
def test_products_of_batches_and_vectors(x, weight):
    check([node("MatMul", "x w")], {"x": random(*x)}, {"w": pruned(*weight, zeros=0.97)})


def test_explain_gives_the_zeros_and_the_gain():
    x, weight = random(64, 200), pruned(200, 150)
    explanation = load([node("MatMul", "x w")], {"x": x}, {"w": weight}).explain(x)
    (step,) = explanation.steps
    assert step.zeros == pytest.approx((weight == 0).mean())
    assert step.gain > 1.5
    assert f"{step.zeros:.1%}  {step.gain:.2f}x" in str(explanation)


def sparse_product(values, indices, shape, as_constant=False):
    parts = numpy_helper.from_array(np.asarray(values, np.float32), "w"), numpy_helper.from_array(np.asarray(indices))
    tensor = helper.make_sparse_tensor(*parts, shape)
    constant = [node("Constant", "", "w", sparse_value=tensor)] if as_constant else []
    model = build([*constant, node("MatMul", "x w")], {"x": random(1, 1)})
    if not as_constant:
        model.graph.sparse_initializer.append(tensor)
    return model.SerializeToString()


@pytest.mark.parametrize("as_constant", [False, True])
@pytest.mark.parametrize("positions", [np.flatnonzero, np.argwhere])
@pytest.mark.parametrize("zeros", [0.9, 1])
def test_sparse_tensors_in_a_file(as_constant, positions, zeros):
    x, weight = random(64, 200), pruned(200, 150, zeros=zeros)
    model = tw.load(sparse_product(weight[weight != 0], positions(weight), weight.shape, as_constant))
    assert_close(model(x), x.astype(np.float64) @ weight)
    assert [step.algorithm for step in steps_of(model, x)] == ["pruned"]


@pytest.mark.parametrize(
    ("indices", "shape", "message"),
    [
        ([0, 6], (2, 3), r"the index \[?6\]? is outside its shape \(2, 3\)"),
        ([[0, 0], [0, 3]], (2, 3), r"the index \[0, 3\] is outside"),
        ([-1, 0], (2, 3), "is outside"),
        ([1, 1], (2, 3), "it lists an index twice"),
        ([0, 1, 2], (2, 3), r"n values need integers of shape \(n,\) or \(n, 2\)"),
        ([0.0, 1.0], (2, 3), "its indices are float64"),
        ([0, 1], (2, -3), r"its shape is \(2, -3\)"),
        ([0, 1], (10**6, 10**6), "too large"),
    ],
)
def test_bad_sparse_tensors_are_refused(indices, shape, message):
    with pytest.raises(tw.Error, match=f"sparse tensor 'w': .*{message}"):
        tw.load(sparse_product([1, 2], indices, shape))


def inner_channels(nodes, constants, outputs="y", **options):
    """The channels that the first layer writes, in a model that gives ONNX Runtime's results."""
    x = random(1, 8, 6, 6)
    model = check([node("Conv", "x a bias", "t"), *nodes], {"x": x}, constants, outputs, **options)
    return next(step.shape[1] for step in steps_of(model, x) if "Convolution" in step.ops)


@pytest.fixture
def constants():
    """Half of the filters of `a` are zero. Of those, 8 have a negative bias, and 8 a positive one."""
    first, bias = random(32, 8, 1, 1), random(32)
    first[::2], bias[::4], bias[2::4] = 0, -1, 1
    return {"a": first, "bias": bias, "b": random(5, 32, 3, 3), "d": random(32, 1, 3, 3)}


def test_channels_of_one_value_are_removed(constants):
    assert inner_channels([node("Relu", "t", "u"), node("Conv", "u b")], constants) == 16


def test_beside_padding_only_channels_of_zero_are_removed(constants):
    assert inner_channels([node("Relu", "t", "u"), node("Conv", "u b", pads=[1] * 4)], constants) == 24
    assert inner_channels([node("Sigmoid", "t", "u"), node("Conv", "u b", pads=[1] * 4)], constants) == 32


def test_channels_that_only_zeros_read_are_removed(constants):
    constants["a"], constants["b"][:, 8:] = random(32, 8, 1, 1), 0
    assert inner_channels([node("Tanh", "t", "u"), node("Conv", "u b", pads=[1] * 4)], constants) == 8


def test_removal_passes_through_depthwise_layers_and_pools(constants):
    nodes = [
        node("Relu", "t", "u"),
        node("Conv", "u d", "v", group=32, pads=[1] * 4),
        node("MaxPool", "v", "w", kernel_shape=[2, 2]),
        node("Conv", "w b"),
    ]
    assert inner_channels(nodes, constants) == 24


def test_a_residual_channel_goes_only_if_both_sides_are_zero(constants):
    constants["c"] = random(32, 32, 1, 1)
    constants["c"][:16] = 0
    assert inner_channels([node("Conv", "t c", "u"), node("Add", "t u", "v"), node("Conv", "v b")], constants) == 24


def test_a_layer_of_only_zeros_keeps_one_vector(constants):
    constants["a"][:] = 0
    assert inner_channels([node("Conv", "t b")], constants) == 8


def test_channels_stay_where_they_could_show(constants):
    assert inner_channels([node("Conv", "t b")], constants, outputs="y t") == 32
    assert inner_channels([node("Softmax", "t", "u", axis=1), node("Conv", "u b")], constants) == 32
    assert inner_channels([node("Conv", "t b")], constants, exact=True) == 32
    constants["scale"] = random(32, 1, 1)
    assert inner_channels([node("Relu", "t", "u"), node("Mul", "u scale", "v"), node("Conv", "v b")], constants) == 32
