"""A session whose model is refused runs on the real ONNX Runtime."""

import warnings

import numpy as np
import onnxruntime as real
import pytest

import tilewright as tw
import tilewright.onnxruntime as ours
from tests.models import build, node
from tilewright.onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NotImplemented

X = np.array([[1, 2], [3, 4]], np.float32)
REFUSED = build([node("com.microsoft.Inverse", "x")], {"x": X}).SerializeToString()


@pytest.fixture(autouse=True)
def with_the_fallback_on(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_FALLBACK")
    warnings.simplefilter("error")


def fallen_back(source=REFUSED, options=None, cause="com.microsoft.Inverse"):
    with pytest.warns(ours.FallbackWarning, match=f"runs on ONNX Runtime.*{cause}") as caught:
        session = ours.InferenceSession(source, options)
    assert [warning.filename for warning in caught] == [__file__]
    return session


def test_a_refused_model_runs_in_every_way_after_one_warning():
    session, expected = fallen_back(), np.linalg.inv(X)
    assert [(arg.name, arg.type) for arg in session.get_inputs()] == [("x", "tensor(float)")]
    assert session.get_modelmeta().graph_name == "test"
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding, ours.RunOptions())
    (value,) = session.run_with_ort_values(None, {"x": ours.OrtValue.ortvalue_from_numpy(X)})
    for result in (session.run(["y"], {"x": X})[0], binding.copy_outputs_to_cpu()[0], value.numpy()):
        np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_the_real_session_gets_the_options_and_raises_our_exceptions(tmp_path):
    options = ours.SessionOptions()
    options.intra_op_num_threads, options.execution_mode = 1, ours.ExecutionMode.ORT_PARALLEL
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = fallen_back(options=options)
    theirs = session._real_session._session.get_session_options()
    assert (theirs.intra_op_num_threads, theirs.execution_mode) == (1, real.ExecutionMode.ORT_PARALLEL)
    assert theirs.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(InvalidArgument, match="Invalid rank"):
        session.run(None, {"x": X[0]})
    assert [session.end_profiling()] == [str(file) for file in tmp_path.iterdir()]


def test_a_file_in_the_ort_format_runs(tmp_path):
    options = real.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    real.InferenceSession(build([node("Neg", "x")], {"x": X}).SerializeToString(), options)
    assert (fallen_back(tmp_path / "model.ort", cause="ORT format").run(None, {"x": X})[0] == -X).all()


def test_a_refusal_in_a_run_falls_back_too():
    x = np.ones((1,) * 32, np.float32)
    session = ours.InferenceSession(build([node("Unsqueeze", "x at")], {"x": x}, {"at": [0]}).SerializeToString())
    with pytest.warns(ours.FallbackWarning, match="more than 32 axes"):
        assert session.run(None, {"x": x})[0].ndim == 33
    assert session.run(None, {"x": x})[0].ndim == 33


def test_a_model_that_neither_can_run_fails_as_on_onnx_runtime():
    with pytest.raises(Fail, match="Foo"):
        ours.InferenceSession(build([node("com.microsoft.Foo", "x")], {"x": X}).SerializeToString())


def test_a_model_that_loads_stays_here_whatever_it_is_fed():
    session = ours.InferenceSession(build([node("Add", "x w")], {"x": X}, {"w": X}).SerializeToString())
    with pytest.raises(Fail, match="Add"):
        session.run(None, {"x": np.ones((3, 3), np.float32)})
    assert session._real_session is None


def test_load_never_falls_back():
    with pytest.raises(tw.UnsupportedError, match="Inverse"):
        tw.load(REFUSED)


@pytest.mark.parametrize(("setting", "kind"), [("0", NotImplemented), ("no", tw.InvalidArgumentError)])
def test_the_fallback_can_be_switched_off(monkeypatch, setting, kind):
    monkeypatch.setenv("TILEWRIGHT_FALLBACK", setting)
    with pytest.raises(kind, match="TILEWRIGHT_FALLBACK"):
        ours.InferenceSession(REFUSED)
