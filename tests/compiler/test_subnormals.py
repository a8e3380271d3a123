"""Subnormal numbers follow IEEE 754, except as the operands and sums of a product."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tests.models import check, load, node, run, steps
from tests.reference import random

SMALLEST = 2.0**-149
GUARD = np.float32(1e-38)
TINY = np.float32([0, SMALLEST, 3e-42, 1e-40, 1e-39, 5e-39, 1e-38, 2e-38]).reshape(1, 1, 8)
IMAGE = random(1, 16, 12, 12)
IDENTITY = np.eye(16, dtype=np.float32)


def assert_rounded(result, expected):
    assert_allclose(result, expected, rtol=1e-5, atol=SMALLEST)


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (node("Add", "x x"), lambda x: x + x),
        (node("Div", "x guard"), lambda x: x / GUARD),
        (node("Sqrt", "x"), np.sqrt),
        (node("Log", "x"), np.log),
        (node("Pow", "x exponent"), lambda x: x**0.3),
        (node("Sign", "x"), np.sign),
        (node("Less", "x guard"), lambda x: x < GUARD),
        (node("Cast", "x", to=9), lambda x: x != 0),
        (node("ReduceSum", "x"), lambda x: x.sum(keepdims=True)),
        (node("ArgMax", "x", axis=2), lambda x: x.argmax(2, keepdims=True)),
        (node("MaxPool", "x", kernel_shape=[2], strides=[2]), lambda x: x[..., 1::2]),
        (node("AveragePool", "x", kernel_shape=[2], strides=[2]), lambda x: x.reshape(1, 1, 4, 2).mean(3)),
        (node("LayerNormalization", "x ones", epsilon=1e-12), lambda x: (x - x.mean()) * 1e6),
    ],
    ids=lambda each: getattr(each, "op_type", ""),
)
def test_an_op_that_is_no_product_keeps_subnormals(op, reference):
    constants = {"guard": GUARD, "exponent": np.float32(0.3), "ones": np.ones(8, np.float32)}
    with np.errstate(divide="ignore"):
        assert_allclose(run([op], {"x": TINY}, constants), reference(TINY.astype(np.float64)), 1e-4, SMALLEST)


@pytest.mark.parametrize("length", [8, 300])
def test_softmax_has_its_whole_tail(target, length):
    x = np.full((2, length), -np.inf, np.float32)
    x[0, :8] = [0, -80, -87.5, -90, -100, -103, -105, -1e9]
    x[1, :2] = [0, -90]
    wide = x.astype(np.float64)
    assert_rounded(run([node("Softmax", "x")], {"x": x}), special.softmax(wide, 1))
    assert_rounded(run([node("LogSoftmax", "x")], {"x": x})[1, :2], [-np.exp(-90.0), -90])


def layer(kind):
    """The nodes and weights of a product whose result `sum` is its input `x`."""
    pointwise = {"w": IDENTITY.reshape(16, 16, 1, 1)}
    centre = np.pad(np.ones((1, 1), np.float32), 1)
    depthwise = {"d": np.tile(centre, (16, 1, 1, 1))}
    return {
        "pointwise": ([node("Conv", "x w", "sum")], pointwise),
        "3x3": ([node("Conv", "x w", "sum", pads=[1] * 4)], {"w": pointwise["w"] * centre}),
        "depthwise": ([node("Conv", "x d", "sum", pads=[1] * 4, group=16)], depthwise),
        "separable": (
            [node("Conv", "x d", "inner", pads=[1] * 4, group=16), node("Conv", "inner w", "sum")],
            depthwise | pointwise,
        ),
        "transposed": ([node("ConvTranspose", "x w", "sum")], pointwise),
        "matmul": ([node("MatMul", "x w", "sum")], {"w": np.eye(12, dtype=np.float32)}),
    }[kind]


KINDS = ["pointwise", "3x3", "depthwise", "separable", "transposed", "matmul"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_guard_after_a_product_counts(kind):
    nodes, weights = layer(kind)
    nodes += [node("Relu", "sum", "p"), node("Add", "p guard", "guarded"), node("Log", "guarded")]
    x = np.where(IMAGE > 0, 2, -2).astype(np.float32)
    assert_allclose(run(nodes, {"x": x}, weights | {"guard": GUARD}), np.log(x.clip(0) + GUARD), rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_flushes_to_stay_fast_unless_exact(kind):
    nodes, weights = layer(kind)
    x = np.full_like(IMAGE, 1e-40)
    assert not run(nodes, {"x": x}, weights, "sum").any()
    assert_array_equal(run(nodes, {"x": x}, weights, "sum", exact=True), x)


@pytest.mark.parametrize(
    ("followers", "value", "expected"),
    [
        ([node("Exp", "sum")], -95, np.exp(-95.0)),
        ([node("Sigmoid", "sum")], -95, np.exp(-95.0)),
        ([node("Sigmoid", "sum", "p"), node("Log", "p")], -90, -90),
        ([node("Exp", "sum", "p"), node("Add", "p p")], -90, 2 * np.exp(-90.0)),
        ([node("Add", "sum guard")], 0, GUARD),
        ([node("Transpose", "sum", "turned", perm=[0, 1, 3, 2]), node("Add", "turned guard")], 0, GUARD),
        ([node("Clip", "sum guard")], -1, GUARD),
        ([node("Mul", "sum sum")], 1e-20, 1e-40),
        ([node("Mul", "sum small")], 1e-10, 1e-40),
        ([node("Mul", "sum other")], 1e30, 1e-10),
        ([node("Mul", "other large", "scaled"), node("Add", "sum scaled")], 0, 1e-10),
        ([node("Add", "sum other", "guarded"), node("Sqrt", "guarded")], 0, 1e-20),
        ([node("Greater", "other sum")], 0, True),
    ],
)
def test_what_follows_a_product_keeps_subnormals(followers, value, expected):
    nodes, weights = layer("pointwise")
    constants = weights | {"guard": GUARD, "small": np.float32(1e-30), "large": np.float32(1e30)}
    inputs = {"x": np.full_like(IMAGE, value), "other": np.full_like(IMAGE, 1e-40)}
    assert_rounded(run(nodes + followers, inputs, constants), np.full(IMAGE.shape, expected))


@pytest.mark.parametrize(
    "followers",
    [
        *([node(kind, "sum")] for kind in ("Relu", "HardSwish", "LeakyRelu", "Mish", "Tanh", "Sigmoid", "Exp")),
        *([node(kind, "sum", "gate"), node("Mul", "sum gate")] for kind in ("Sigmoid", "HardSigmoid")),
        [node("Mul", "sum slope", "steeper"), node("Sigmoid", "steeper", "gate"), node("Mul", "sum gate")],
        [node("Softplus", "sum", "soft"), node("Tanh", "soft", "gate"), node("Mul", "gate sum")],
        [node("Pow", "sum three", "cube"), node("Add", "sum cube", "steeper"), node("Tanh", "steeper")],
        [node("Mul", "sum scale", "scaled"), node("Add", "scaled x", "residual"), node("Relu", "residual")],
        [node("Cast", "sum", "half", to=10), node("Cast", "half", to=1)],
    ],
)
def test_ordinary_ops_stay_in_the_epilogue(followers):
    nodes, weights = layer("matmul")
    constants = weights | {"scale": random(12), "slope": np.float32(1.702), "three": np.float32(3)}
    model = check(nodes + followers, {"x": IMAGE}, constants)
    assert len(steps(model, IMAGE)) == 1


def test_a_gate_between_two_products_stays_in_the_epilogue():
    nodes, weights = layer("matmul")
    nodes += [node("Mul", "sum x", "gated"), node("MatMul", "gated w")]
    assert steps(load(nodes, {"x": IMAGE}, weights), IMAGE) == ["MatMul+Multiply", "MatMul"]


def test_subnormal_scales_flush_only_on_their_way_into_a_product():
    """Flushing shows here only because the input is huge."""
    x = np.full_like(IMAGE, 1e30)
    constants = {"scale": np.full(12, 1e-40, np.float32), "w": np.eye(12, dtype=np.float32)}
    nodes = [node("Mul", "x scale", "scaled"), node("Relu", "scaled", "p"), node("MatMul", "p w")]
    assert not run(nodes, {"x": x}, constants).any()
    for result in run(nodes, {"x": x}, constants, "y p"):
        assert_rounded(result, np.full(x.shape, 1e-10))


@pytest.mark.parametrize(("prior", "guard"), [(0, GUARD), (GUARD, 0)])
def test_a_subnormal_prior_in_the_scores_of_an_attention_counts(prior, guard):
    nodes = [
        node("Transpose", "x", "keys", perm=[0, 2, 1]),
        node("MatMul", "x keys", "scores"),
        node("Add", "prior guard", "guarded"),
        node("Log", "guarded", "bias"),
        node("Add", "scores bias", "biased"),
        node("Softmax", "biased", "weights"),
        node("MatMul", "weights x"),
    ]
    x = random(2, 16, 8) / 3
    result = run(nodes, {"x": x, "prior": np.full((2, 16, 16), prior, np.float32)}, {"guard": np.float32(guard)})
    assert_allclose(result, special.softmax(x @ x.transpose(0, 2, 1), 2) @ x, atol=1e-4)
