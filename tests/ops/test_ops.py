"""Each op's attributes and shapes, and what it refuses."""

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.models import check, node, run
from tests.reference import assert_close, random

X = random(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("size", "attributes", "expected"),
    [
        (6, {"dilations": [2], "auto_pad": "SAME_UPPER"}, [310, 420, 531, 642, 53, 64]),
        (4, {"strides": [2], "auto_pad": "SAME_UPPER"}, [321, 43]),
        (4, {"strides": [2], "auto_pad": "SAME_LOWER"}, [210, 432]),
    ],
)
def test_same_padding_of_a_convolution(size, attributes, expected):
    x, w = np.arange(1, size + 1, dtype=np.float32).reshape(1, 1, -1), np.float32([[[1, 10, 100]]])
    assert run([node("Conv", "x w", **attributes)], {"x": x}, {"w": w}).tolist() == [[expected]]


@pytest.mark.parametrize(
    ("auto_pad", "expected"), [("SAME_UPPER", [1, 10, 102, 20, 203, 30]), ("SAME_LOWER", [10, 102, 20, 203, 30, 300])]
)
def test_same_padding_of_a_transposed_convolution(auto_pad, expected):
    x, w = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10, 100]]])
    assert run([node("ConvTranspose", "x w", strides=[2], auto_pad=auto_pad)], {"x": x}, {"w": w}).tolist() == [
        [expected]
    ]


def test_unequal_padding_around_one_tap_holds_the_bias():
    constants = {"w": np.ones((1, 1, 1, 1), np.float32), "b": np.float32([5])}
    y = run([node("Conv", "x w b", pads=[0, 1, 2, 0])], {"x": np.float32([[[[1, 2], [3, 4]]]])}, constants)
    assert y[0, 0].tolist() == [[5, 6, 7], [5, 8, 9], [5, 5, 5], [5, 5, 5]]


def test_a_whole_map_added_to_a_grouped_convolution_is_not_a_bias():
    c, w = np.arange(24, dtype=np.float32).reshape(1, 6, 2, 2), np.ones((6, 3, 1, 1), np.float32)
    y = run([node("Conv", "x w", "a", group=2), node("Add", "a c")], {"x": np.ones_like(c)}, {"w": w, "c": c})
    np.testing.assert_array_equal(y, 3 + c)


def test_a_convolution_may_take_its_weights_as_inputs():
    inputs = {"x": random(2, 4, 9, 8), "w": random(6, 2, 3, 2), "b": random(6)}
    y = run([node("Conv", "x w b", group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1])], inputs)
    assert_close(
        y, reference.conv(*inputs.values(), groups=2, stride=[2, 1], dilation=[1, 2], padding=[(1, 2), (0, 1)])
    )


def test_a_folded_batch_norm_uses_its_epsilon():
    one, zero, x = np.float32([1]), np.float32([0]), np.ones((1, 1, 1), np.float32)
    nodes = [node("Conv", "x w", "a"), node("BatchNormalization", "a one zero zero zero", epsilon=0.01)]
    assert_close(run(nodes, {"x": x}, {"w": x, "one": one, "zero": zero}), [[[10]]])


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4, 5)])
def test_a_batch_norm_takes_constant_or_fed_statistics(shape):
    statistics = {name: np.abs(random(3, seed=seed)) for seed, name in enumerate("gbms")}
    nodes = [node("BatchNormalization", "x g b m s", epsilon=0.1)]
    check(nodes, {"x": random(*shape)}, statistics)
    check(nodes, {"x": random(*shape)} | statistics)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *[((5,), (5,)), ((5,), (5, 3)), ((4, 5), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 4, 5), (5, 3))],
        *[((4, 5), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 3)), ((4, 5), (1, 1, 5, 3)), ((4, 0), (0, 3)), ((0, 5), (5, 3))],
    ],
)
def test_a_product_follows_numpy(left, right):
    a, b = random(*left), random(*right, seed=1)
    c = random(*(a @ b).shape, seed=2)
    nodes, expected = [node("MatMul", "a b", "p"), node("Add", "p c")], a.astype(np.float64) @ b + c
    assert_close(run(nodes, {"a": a, "b": b, "c": c}), expected)
    assert_close(run(nodes, {"a": a}, {"b": b, "c": c}), expected)


@pytest.mark.parametrize("bias", [(), (3,), (4, 1), (4, 3)])
@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "beta": 0.0}, {"transB": 1, "alpha": 0.5, "beta": -2.0}])
def test_gemm(attributes, bias):
    a, b = random(4, 5), random(5, 3)
    a, b = a.T if "transA" in attributes else a, b.T if "transB" in attributes else b
    check([node("Gemm", "a b c", **attributes)], {"a": a}, {"b": b, "c": random(*bias)})


@pytest.mark.parametrize(
    ("op", "constant", "opset"),
    [
        *[(node("Softmax", "x", **axis), 0, opset) for axis in ({}, {"axis": 0}, {"axis": -2}) for opset in (11, 13)],
        (node("ReduceMean", "x"), 0, 13),
        (node("ReduceMean", "x", axes=[-1, 1], keepdims=0), 0, 13),
        (node("ReduceMean", "x c"), [0, 2], 18),
        (node("ReduceMean", "x", noop_with_empty_axes=1), 0, 18),
        (node("GlobalAveragePool", "x"), 0, 19),
        *[(node("Flatten", "x", axis=axis), 0, 19) for axis in (0, 1, -1, 4)],
        *[(node("Reshape", "x c"), shape, 19) for shape in ([0, -1], [4, 0, -1], [120])],
        (node("Unsqueeze", "x", axes=[-1, 0]), 0, 11),
        (node("Unsqueeze", "x c"), [3, 1], 13),
        (node("Shape", "x", start=1, end=-1), 0, 19),
        (node("Gather", "x c", axis=1), [[-1, 0], [1, 1]], 19),
        (node("Gather", "x c", axis=-1), 2, 19),
        (node("Concat", "x x x", axis=-2), 0, 19),
        (node("Dropout", "x", "y mask", ratio=0.3), 0, 10),
        (node("Dropout", "x _ c"), False, 19),
        (node("Sum", "x"), 0, 19),
        (node("Sum", "x c x"), random(3, 1, 1), 19),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_an_op_matches_onnx_runtime_in_either_layout(op, constant, opset):
    for x in (X, np.ascontiguousarray(X.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)):
        check([op], {"x": x}, {"c": constant}, opset=opset)


@pytest.mark.parametrize(("op", "opset"), [(node("Squeeze", "x"), 13), (node("Squeeze", "x", axes=[-1]), 11)])
def test_squeeze(op, opset):
    check([op], {"x": random(1, 3, 1)}, opset=opset)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_arithmetic_keeps_its_type(dtype):
    nodes = [node("Mul", "x c", "p"), node("Add", "p x")]
    check(nodes, {"x": (X * 100).astype(dtype)}, {"c": np.arange(5, dtype=dtype)}, tolerance=1e-14)


def test_relu_passes_nan_on():
    y = run([node("Relu", "x")], {"x": np.float32([np.nan, -np.inf, np.inf, -1])})
    np.testing.assert_array_equal(y, [np.nan, 0, np.inf, 0])


def test_sums_of_nothing():
    x = np.zeros((1, 0, 4, 4), np.float32)
    assert_close(run([node("ReduceMean", "x c")], {"x": x}, {"c": [1]}), np.full((1, 1, 4, 4), np.nan))
    for taps in (1, 3):
        constants = {"w": random(2, 0, taps, taps), "b": np.float32([7, 7])}
        y = run([node("Conv", "x w b", pads=[taps // 2] * 4)], {"x": x}, constants)
        assert_close(y, np.full((1, 2, 4, 4), 7))


@pytest.mark.parametrize(
    ("op", "constant", "cause"),
    [
        (node("Add", "x c"), random(4), "do not broadcast"),
        (node("Add", "x c"), 1, "float32 and int64"),
        (node("Add", "x"), 0, "has 1 inputs, but takes 2"),
        (node("Conv", "x c"), random(4, 2, 1, 1), "has 3 channels"),
        (node("Conv", "x c"), random(4, 3, 5, 5), "does not fit"),
        (node("Conv", "x c", strides=[0, 1]), random(4, 3, 1, 1), r"strides is \(0, 1\)"),
        (node("Conv", "x c", auto_pad="SAME"), random(4, 3, 1, 1), "auto_pad is 'SAME'"),
        (node("Conv", "x c", pads=[1, 1, 1]), random(4, 3, 1, 1), r"pads is \(1, 1, 1\)"),
        (node("Conv", "x c", kernel_shape=[3, 3]), random(4, 3, 1, 1), r"kernel_shape is \(3, 3\)"),
        (node("MaxPool", "x"), 0, "'kernel_shape' is required"),
        (node("BatchNormalization", "x c c c c"), random(4), "has size 3"),
        (node("BatchNormalization", "x c c c c", training_mode=1), random(4), "has 3 channels"),
        (node("Dropout", "x _ c"), True, "training"),
        (node("MatMul", "x c"), random(4, 3), "inner sizes 5 and 4"),
        (node("Softmax", "x", axis=4), 0, "axis 4 is out of range"),
        (node("Softmax", "x", axis=1.5), 0, "'axis' is 1.5"),
        (node("Reshape", "x c"), [7, -1], "cannot take the shape"),
        (node("Squeeze", "x c"), [0], "size 1"),
        (node("ReduceMean", "x c"), [1, -3], "one axis twice"),
        (node("Concat", "x c", axis=0), random(2, 3), "differ"),
        (node("Gather", "x c"), [2], "index 2 is out of range"),
        (node("Sum", ""), 0, "no inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_node_and_the_cause(op, constant, cause):
    op.name = "culprit"
    with pytest.raises(tw.Error, match=f"'culprit'.*{cause}"):
        run([op], {"x": X}, {"c": constant})
