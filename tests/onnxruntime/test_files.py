"""The files that a session reads and writes: external data, a saved model and a profile."""

import gc
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.onnxruntime as ours
from tests.models import build, node

X = np.arange(600, dtype=np.float32).reshape(2, 300)


@pytest.fixture(autouse=True)
def model_with_external_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("given").mkdir()
    model = build([node("Mul", "x v", "p"), node("Add", "p w")], {"x": X}, {"v": X * 0 + 2, "w": X})
    onnx.save(model, "given/model.onnx", save_as_external_data=True, location="weights", size_threshold=0)


def result(ort, source, options=None):
    return ort.InferenceSession(source, options).run(None, {"x": X})[0]


@pytest.mark.parametrize("way", ["folder", "files", "values"])
def test_a_model_given_as_bytes_gets_its_external_data(ort, way):
    options, data = ort.SessionOptions(), Path("given/weights").read_bytes()
    values = [ort.OrtValue.ortvalue_from_numpy(x) for x in (X * 0 + 2, X)]
    if way == "folder":
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", "given")
    elif way == "files":
        options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    else:
        options.add_external_initializers(["v", "w"], values)
    assert_array_equal(result(ort, Path("given/model.onnx").read_bytes(), options), 3 * X)


def test_external_data_that_does_not_fit_is_refused():
    short, wrong = ours.SessionOptions(), ours.SessionOptions()
    short.add_external_initializers_from_files_in_memory(["weights"], [bytes(3000)], [3000])
    wrong.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(X.T))
    for options, words in ((short, "'w': it holds 600 bytes"), (wrong, r"give float32 of shape \(300, 2\)")):
        with pytest.raises(tw.InvalidArgumentError, match=words):
            ours.InferenceSession("given/model.onnx", options)


@pytest.mark.parametrize("data_file", [None, "saved.data"])
def test_a_saved_model_runs_anywhere_on_either_engine(ort, data_file):
    options = ours.SessionOptions()
    options.optimized_model_filepath = "saved.onnx"
    if data_file:
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", data_file)
    ours.InferenceSession("given/model.onnx", options)
    Path("given/weights").unlink()
    assert_array_equal(result(ort, "saved.onnx"), 3 * X)
    assert (Path("saved.onnx").stat().st_size < X.nbytes) == bool(data_file)


@pytest.mark.parametrize("length", ["0", "02400"])
def test_a_length_of_zero_is_one_that_is_not_stated(ort, length):
    model = onnx.load("given/model.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "length":
            entry.value = length
    Path("given/model.onnx").write_bytes(model.SerializeToString())
    assert_array_equal(result(ort, "given/model.onnx"), 3 * X)


@pytest.mark.parametrize("in_memory", [False, True])
def test_external_data_of_4_bits_is_read_and_saved(ort, in_memory):
    nodes = [node("DequantizeLinear", "q scale", "w"), node("Add", "x w")]
    model = build(nodes, {"x": X}, {"scale": np.float32(2)}, opset=21)
    model.ir_version = 10
    model.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, X.shape, b"\xf3" * 300, raw=True)
    )
    onnx.save(model, "given/int4.onnx", save_as_external_data=True, location="int4", size_threshold=100)
    options, source = ours.SessionOptions(), "given/int4.onnx"
    options.optimized_model_filepath = "saved.onnx"
    if in_memory:
        options.add_external_initializers_from_files_in_memory(["int4"], [Path("given/int4").read_bytes()], [300])
        source = Path(source).read_bytes()
    expected = X + np.tile(np.float32([6, -2]), 150)
    assert_array_equal(result(ours, source, options), expected)
    assert_array_equal(result(ort, "saved.onnx"), expected)


def test_external_data_may_be_overwritten_after_loading():
    session = ours.InferenceSession("given/model.onnx")
    Path("given/weights").write_bytes(b"")
    assert_array_equal(session.run(None, {"x": X})[0], 3 * X)


def test_the_ort_format_is_not_written():
    options = ours.SessionOptions()
    options.optimized_model_filepath = "saved.ort"
    with pytest.raises(tw.UnsupportedError, match="ORT format"):
        ours.InferenceSession("given/model.onnx", options)


def test_a_profile_is_a_chrome_trace_of_each_run(ort):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, "trace"
    session = ort.InferenceSession("given/model.onnx", options)
    for _ in range(2):
        assert_array_equal(session.run(None, {"x": X})[0], 3 * X)
    assert session.get_profiling_start_time_ns() > 0
    name = session.end_profiling()
    events = json.loads(Path(name).read_text())
    assert name.startswith("trace_") and session.end_profiling() == ""
    assert all(event["ph"] == "X" and event["dur"] >= 0 <= event["ts"] for event in events)
    assert [event["name"] for event in events].count("model_run") == 2
    nodes = [event for event in events if event["cat"] == "Node"]
    assert all(event["name"].endswith("_kernel_time") for event in nodes)
    assert sum("Add" in event["args"]["op_name"] for event in nodes) == 2


def test_a_profile_that_is_never_ended_is_written_when_its_session_goes(ort):
    options = ort.SessionOptions()
    options.enable_profiling = True
    result(ort, "given/model.onnx", options)
    gc.collect()
    (file,) = Path().glob("onnxruntime_profile_*.json")
    assert "model_run" in file.read_text()
