"""Rules that read an initializer while they translate a node still see the value that a caller puts in its place."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import tilewright as tw
import tilewright.onnxruntime as ours
from tests.models import build, node, onnx_runtime
from tests.quantised import levels
from tests.reference import assert_close, random

ROWS = random(3, 64)
CASES = {
    "MatMulNBits": (
        node("com.microsoft.MatMulNBits", "x w scales zeros", K=64, N=5, bits=4, block_size=16),
        ROWS,
        {"w": levels(5, 4, 8), "scales": random(5, 4), "zeros": levels(5, 2)},
    ),
    "MatMulBnb4": (
        node("com.microsoft.MatMulBnb4", "x w scales", K=64, N=5, block_size=16, quant_type=1),
        ROWS,
        {"w": levels(160), "scales": np.abs(random(20))},
    ),
    "GatherBlockQuantized": (
        node("com.microsoft.GatherBlockQuantized", "w x scales zeros", block_size=16),
        np.array([5, 0, 2]),
        {"w": levels(6, 24), "scales": random(6, 3), "zeros": levels(6, 2)},
    ),
    "DequantizeLinear": (
        node("DequantizeLinear", "x scales zeros"),
        levels(3, 5),
        {"scales": random(5), "zeros": levels(5)},
    ),
    "Conv": (node("Conv", "x w", kernel_shape=[3]), random(1, 2, 9), {"w": random(4, 2, 3)}),
}
each_initializer = pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in CASES for name in CASES[kind][2]]
)


def with_overridable(name, op, x, constants):
    model = build([op], {"x": x}, constants)
    element_type = helper.np_dtype_to_tensor_dtype(constants[name].dtype)
    model.graph.input.append(helper.make_tensor_value_info(name, element_type, constants[name].shape))
    return tw.load(model.SerializeToString())


def expected(op, x, constants):
    return onnx_runtime(build([op], {"x": x}, constants), {"x": x})["y"]


@each_initializer
def test_a_fed_initializer_replaces_the_stored_one(kind, name):
    op, x, constants = CASES[kind]
    model = with_overridable(name, op, x, constants)
    fed = {name: constants[name][::-1].copy()}
    assert_close(model.run({"x": x, **fed})["y"], expected(op, x, constants | fed))
    assert_close(model(x), expected(op, x, constants))
    assert not any(step.is_host for step in model.explain(x).steps)


@each_initializer
def test_an_edit_of_a_shared_initializer_is_seen(kind, name):
    op, x, constants = CASES[kind]
    shared = constants[name].copy()
    options = ours.SessionOptions()
    options.add_initializer(name, ours.OrtValue.ortvalue_from_numpy(shared))
    session = ours.InferenceSession(build([op], {"x": x}, constants).SerializeToString(), options)
    for value in (constants[name], constants[name][::-1]):
        shared[...] = value
        assert_close(session.run(None, {"x": x})[0], expected(op, x, constants | {name: shared}))


def test_a_dropout_that_is_fed_training_mode_is_refused():
    constants = {"ratio": np.array(0.5, np.float32), "training": np.array(False)}
    model = with_overridable("training", node("Dropout", "x ratio training"), ROWS, constants)
    assert_array_equal(model(ROWS), ROWS)
    assert_array_equal(model.run({"x": ROWS, "training": np.array(False)})["y"], ROWS)
    with pytest.raises(tw.UnsupportedError, match="training mode is not supported"):
        model.run({"x": ROWS, "training": np.array(True)})
