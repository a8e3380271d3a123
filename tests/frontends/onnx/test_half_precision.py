"""Models in float16 and bfloat16, which are computed in float32."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from tests import reference
from tests.models import build, either, node, run
from tests.reference import random

pytestmark = pytest.mark.parametrize("half", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)


def test_a_network_rounds_only_its_outputs(half):
    x, w = random(1, 8, 9, 9).astype(half), (random(8, 8, 3, 3) / 8).astype(half)
    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "b"), node("Conv", "b w")]
    y, expected = run(nodes, {"x": x}, {"w": w}), reference.conv(np.maximum(reference.conv(x, w), 0), w)
    assert y.dtype == half
    np.testing.assert_allclose(y.astype(float), expected, rtol=float(ml_dtypes.finfo(half).eps) / 2, atol=2e-5)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_cast_like_a_computed_half_rounds(half, is_constant):
    x, like = random(3, 7), np.ones(2, half)
    nodes = [node("Exp", "like", "e"), node("CastLike", "x e", "h"), node("Cast", "h", to=1)]
    y = run(nodes, {"like": like}, {"x": x}) if is_constant else run(nodes, {"like": like, "x": x})
    np.testing.assert_array_equal(y, x.astype(half).astype(np.float32))


def test_a_cast_like_the_shape_of_a_half_gives_integers(half):
    y = run([node("Shape", "x", "s"), node("CastLike", "x s")], {"x": np.array([1.5, -2.5], half)})
    assert (y.dtype, y.tolist()) == (np.int64, [1, -2])


def test_inner_tensors_come_back_in_their_own_types(half):
    x, number = random(2, 5).astype(half), helper.np_dtype_to_tensor_dtype(half)
    nodes = [
        node("Relu", "x", "relu"),
        node("Less", "x relu", "less"),
        node("Where", "less x w", "where"),
        node("TopK", "where k", "top indices"),
        node("Cast", "top", "wide", to=1),
        node("Exp", "wide", "exp"),
        node("Cast", "indices", "narrow", to=number),
        node("DequantizeLinear", "byte w", "real"),
        either("yes", node("Neg", "x", "t"), node("Abs", "x", "e"), "chosen"),
    ]
    constants = {"w": np.array(2, half), "k": [2], "yes": True, "byte": np.int8(3)}
    types = dict.fromkeys(["relu", "where", "top", "narrow", "real", "chosen", "w"], half)
    types |= {"less": bool, "indices": np.int64, "wide": np.float32, "exp": np.float32}
    results = tw.load(build(nodes, {"x": x}, constants, "exp").SerializeToString(), outputs=list(types)).run({"x": x})
    assert {name: result.dtype for name, result in results.items()} == types
    np.testing.assert_array_equal(results["chosen"], -x)
