"""What a session's options and the environment do to its model."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.onnxruntime as ours
from tests.models import build, node
from tilewright.model import source_of

X = np.ones((1, 400), np.float32)


def sharing(ort, op, weights, fed=X):
    """The options come too: the real session reads the memory that they keep alive."""
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(weights)
    options.add_initializer("w", value)
    model = build([node(op, "x w")], {"x": fed}, {"w": np.zeros_like(weights)})
    return ort.InferenceSession(model.SerializeToString(), options), (options, value)


@pytest.mark.parametrize("shape", [(), (1,), (400,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
def test_a_run_sees_edits_to_a_shared_initializer(ort, shape, dtype):
    weights, x = np.ones(shape, dtype), X.astype(dtype)
    if ort is not ours and dtype is np.float16:
        pytest.skip("ONNX Runtime folds a cast of these weights at load")
    session, _kept = sharing(ort, "Add", weights, x)
    for value in (1, 5, 7, 1):
        weights[...] = value
        assert_array_equal(session.run(None, {"x": x})[0], x + value)


def test_a_run_sees_one_edited_weight_of_a_packed_matrix():
    weights = np.ones((400, 3), np.float32)
    session, _kept = sharing(ours, "MatMul", weights)
    assert session.run(None, {"x": X})[0].tolist() == [[400, 400, 400]]
    weights[-1, -1] = 2
    assert session.run(None, {"x": X})[0].tolist() == [[400, 400, 401]]


def test_a_shared_initializer_does_not_become_an_input(ort):
    session, _kept = sharing(ort, "Add", X.copy())
    assert [arg.name for arg in session.get_inputs()] == ["x"] and not session.get_overridable_initializers()
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="Invalid input name"):
        session.run(None, {"x": X, "w": X})


def test_the_environment_makes_only_sessions_exact(monkeypatch):
    model = build([node("Relu", "x")], {"x": X}).SerializeToString()
    assert not source_of(ours.InferenceSession(model)._model).settings.exact
    monkeypatch.setenv("TILEWRIGHT_EXACT", "1")
    assert source_of(ours.InferenceSession(model)._model).settings.exact
    assert not source_of(tw.load(model)).settings.exact
    monkeypatch.setenv("TILEWRIGHT_PRECISION", "fast")
    with pytest.raises(tw.InvalidArgumentError, match="TILEWRIGHT_PRECISION is 'fast'.*exact"):
        ours.InferenceSession(model)
    monkeypatch.setenv("TILEWRIGHT_EXACT", "yes")
    with pytest.raises(tw.InvalidArgumentError, match="TILEWRIGHT_EXACT is 'yes', but must be 0 or 1"):
        ours.InferenceSession(model)
