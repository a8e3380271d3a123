"""The stand-in's sessions and options, held against the real ONNX Runtime's."""

import copy
import inspect
import sys

import numpy as np
import onnxruntime as real
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
import tilewright.onnxruntime as ours
from tests.models import build, node
from tilewright.runtime.threads import usable_cores

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
K = np.array(3)
FEEDS = {"x": X, "k": K}


def make_model(ir_version=9):
    nodes = [node("Add", "x w"), node("Relu", "y", "z"), node("Neg", "k", "j")]
    model = build(nodes, {}, {"w": np.ones(3, np.float32)}, outputs="y z j")
    for name, kind, shape in [("x", "FLOAT", ["batch", 3]), ("k", "INT64", []), ("w", "FLOAT", [3])]:
        model.graph.input.append(helper.make_tensor_value_info(name, getattr(TensorProto, kind), shape))
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.ir_version = ir_version
    return model


SOURCE = make_model().SerializeToString()


def described(session):
    groups = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    return [[(arg.name, arg.type, arg.shape, str(arg)) for arg in group] for group in groups]


def failure(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value


def assert_same_failure(call):
    """Ours is caught by the same `except`, and has the same status code."""
    expected, actual = failure(lambda: call(real)), failure(lambda: call(ours))
    kind = type(expected)
    if kind.__module__ != "builtins":
        kind = getattr(ours.capi.onnxruntime_pybind11_state, kind.__name__)
        assert str(actual).split(" : ")[:3] == str(expected).split(" : ")[:3]
    assert isinstance(actual, kind) and isinstance(actual, tw.Error)
    return str(actual)


@pytest.mark.parametrize("ir_version", [3, 9])
def test_tensors_are_described_alike(ir_version):
    source = make_model(ir_version).SerializeToString()
    assert described(ours.InferenceSession(source)) == described(real.InferenceSession(source))


@pytest.mark.parametrize("shape", [None, [], [None, -1, "?", "n", 4]])
@pytest.mark.parametrize("kind", ["FLOAT16", "DOUBLE", "UINT8", "BOOL"])
def test_types_and_open_dimensions_are_spelled_alike(kind, shape):
    model = build([node("Identity", "x")], {})
    model.graph.input.append(helper.make_tensor_value_info("x", getattr(TensorProto, kind), shape))
    inputs = [described(module.InferenceSession(model.SerializeToString()))[0] for module in (ours, real)]
    assert inputs[0] == inputs[1]


def test_a_shape_may_be_changed_by_its_reader(ort):
    (x, _) = ort.InferenceSession(SOURCE).get_inputs()
    x.shape[0] = 1
    assert x.shape == ["batch", 3]


@pytest.mark.parametrize("stated", [{}, {"model_version": 7, "domain": "a.b", "doc_string": "c", "producer_name": "d"}])
def test_metadata_is_the_same(stated):
    model = make_model()
    model.MergeFrom(type(model)(**stated))
    helper.set_model_props(model, {"character": "a\n字"})
    actual, expected = (module.InferenceSession(model.SerializeToString()).get_modelmeta() for module in (ours, real))
    assert vars(actual) == {name: getattr(expected, name) for name in dir(expected) if not name.startswith("_")}


@pytest.mark.parametrize("names", [None, [], ["z"], ("j", "y"), ["y", "y"]])
@pytest.mark.parametrize(
    "feeds",
    [{}, {"x": [[1, 2, 3]]}, {"x": [X[0].astype(float)]}, {"x": X[::-1, ::-1]}, {"w": X[1]}, {"w": None}, {"x": X[:0]}],
    ids=["arrays", "lists", "list of arrays", "strided", "overriding", "none", "empty"],
)
def test_runs_give_the_same_list(names, feeds):
    actual, expected = (module.InferenceSession(SOURCE).run(names, FEEDS | feeds) for module in (ours, real))
    assert type(actual) is list
    for result, reference in zip(actual, expected, strict=True):
        assert type(result) is np.ndarray and result.flags.writeable
        np.testing.assert_array_equal(result, reference, strict=True)


@pytest.mark.parametrize("fed", [np.float32([3]), np.float32([[3]]), [3]])
def test_a_scalar_may_be_fed_as_one_element(ort, fed):
    feeds = {"x": np.float32([1, 2]), "k": np.float32(3)}
    session = ort.InferenceSession(build([node("Mul", "x k")], feeds).SerializeToString())
    np.testing.assert_array_equal(session.run(None, feeds | {"k": fed})[0], feeds["x"] * np.float32(fed), strict=True)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="Invalid rank for input: x"):
        session.run(None, {"k": fed, "x": np.float32([[1, 2]])})


def test_outputs_are_c_contiguous_after_a_convolution(ort):
    x = np.ones((1, 4, 5, 5), np.float32)
    model = build([node("Conv", "x w")], {"x": x}, {"w": np.ones((8, 4, 3, 3), np.float32)})
    (y,) = ort.InferenceSession(model.SerializeToString()).run(output_names=None, input_feed={"x": x})
    assert y.flags.c_contiguous and y.shape == (1, 8, 3, 3)


@pytest.mark.parametrize(
    ("names", "feeds", "words"),
    [
        (["q"], FEEDS, "Invalid output name:q"),
        ("y", FEEDS, "list of names"),
        (None, {"k": K}, "Required inputs (['x']) are missing"),
        (None, FEEDS | {"q": X}, "Invalid input name: q"),
        (None, FEEDS | {"q": [1.0]}, "Invalid input name: q"),
        (None, FEEDS | {"x": X.astype(float)}, "Actual: (tensor(double)) , expected: (tensor(float))"),
        (None, FEEDS | {"x": X[0]}, "Invalid rank for input: x Got: 1 Expected: 2"),
        (None, FEEDS | {"x": X.T}, "index: 1 Got: 2 Expected: 3"),
        (None, FEEDS | {"x": [[1], [2, 3]]}, "'x'"),
    ],
)
def test_bad_runs_fail_alike(names, feeds, words):
    assert words in assert_same_failure(lambda module: module.InferenceSession(SOURCE).run(names, feeds))


def test_an_op_that_cannot_run_on_these_sizes_fails_alike():
    source = build([node("Add", "x w")], {"x": X}, {"w": X}).SerializeToString()
    assert "Add" in assert_same_failure(lambda module: module.InferenceSession(source).run(None, {"x": X.T}))


def test_bad_models_fail_alike(tmp_path):
    (tmp_path / "text").write_text("not a model")
    # For a folder, ONNX Runtime's code depends on the system. Ours is always the one that it gives on Linux.
    folders = [tmp_path] if sys.platform == "linux" else []
    for source in (tmp_path / "absent", str(tmp_path / "text"), *folders):
        assert str(source) in assert_same_failure(lambda module, source=source: module.InferenceSession(source))
    for source in (b"", b"abc", SOURCE[:40], 3):
        assert_same_failure(lambda module, source=source: module.InferenceSession(source))


def test_a_model_loads_from_a_path_or_its_text(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(SOURCE)
    for source in (path, str(path)):
        assert ort.InferenceSession(source).run(["j"], FEEDS) == [-3]


@pytest.mark.parametrize("providers", [None, ["CPUExecutionProvider"], [("CPUExecutionProvider", {"a": 1})]])
def test_providers_come_as_names_or_tuples(ort, providers):
    session = ort.InferenceSession(SOURCE, providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}


def test_a_missing_provider_draws_a_warning(ort):
    with pytest.warns(UserWarning, match="'CUDAExecutionProvider' is not in available provider names"):
        session = ort.InferenceSession(SOURCE, None, ["CUDAExecutionProvider"], [{"device_id": 0}])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(("providers", "options"), [(3, None), ([3], None), (["CPUExecutionProvider"], [{}, {}])])
def test_malformed_providers_fail_alike(providers, options):
    assert_same_failure(lambda module: module.InferenceSession(SOURCE).set_providers(providers, options))


@pytest.mark.parametrize(("providers", "options"), [({"CPUExecutionProvider"}, None), (["CPUExecutionProvider"], [])])
def test_a_new_session_survives_malformed_providers(providers, options):
    with pytest.warns(UserWarning, match="but must .* Falling back"):
        session = ours.InferenceSession(SOURCE, None, providers, options)
    assert session.run(["j"], FEEDS) == real.InferenceSession(SOURCE, None, providers, options).run(["j"], FEEDS)
    assert_same_failure(lambda module: module.InferenceSession(SOURCE, None, providers, options, enable_fallback=False))


def test_a_sparse_initializer_that_is_listed_as_an_input_is_overridable(ort):
    model = make_model()
    del model.graph.initializer[:]
    parts = numpy_helper.from_array(np.ones(1, np.float32), "w"), numpy_helper.from_array(np.array([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    session = ort.InferenceSession(model.SerializeToString())
    assert [arg.name for arg in session.get_inputs()] == ["x", "k"]
    assert [arg.name for arg in session.get_overridable_initializers()] == ["w"]
    np.testing.assert_array_equal(session.run(["y"], FEEDS)[0], X + np.array([0, 1, 0]))
    np.testing.assert_array_equal(session.run(["y"], {**FEEDS, "w": X[0]})[0], X + X[0])


def test_text_in_a_feed_is_called_a_string(ort):
    with pytest.raises(Exception, match=r"Actual: \(tensor\(string\)\)"):
        ort.InferenceSession(SOURCE).run(None, {**FEEDS, "k": np.array("three")})


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(name):
    def values(options):
        members = inspect.getmembers(options, lambda value: not callable(value))
        return {key: str(value) for key, value in members if not key.startswith("_")}

    assert values(getattr(ours, name)()) == values(getattr(real, name)())


@pytest.mark.parametrize("name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enums_have_the_same_members(name):
    expected = {key: int(value) for key, value in getattr(real, name).__members__.items()}
    assert dict(getattr(ours, name).__members__) == expected


@pytest.mark.parametrize(("name", "value"), [("threads", 1), ("intra_op_num_threads", "1"), ("execution_mode", 1)])
def test_bad_options_fail_alike(name, value):
    assert name in assert_same_failure(lambda module: setattr(module.SessionOptions(), name, value))


def test_config_entries_are_kept(ort):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    kept = ort.InferenceSession(SOURCE, options).get_session_options()
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="key: session.intra_op.allow_spinning"):
        ort.SessionOptions().get_session_config_entry("session.intra_op.allow_spinning")


@pytest.mark.parametrize(("method", "key"), [("name", "batch"), ("denotation", "DATA_BATCH")])
def test_a_free_dimension_can_be_fixed(ort, method, key):
    options = ort.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{method}")(key, 5)
    session = ort.InferenceSession(SOURCE, options)
    assert session.get_inputs()[0].shape == [5, 3]
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="Got: 2 Expected: 5"):
        session.run(None, FEEDS)


@pytest.mark.parametrize(("asked", "used"), [(1, 1), (2, 2), (0, 3), (-1, 3)])
def test_the_thread_count_is_honoured(asked, used, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "3")
    options = ours.SessionOptions()
    options.intra_op_num_threads = asked
    assert ours.InferenceSession(SOURCE, copy.copy(options))._model.threads == used


def test_run_options_can_stop_a_run(ort):
    session, options = ort.InferenceSession(SOURCE), ort.RunOptions()
    assert session.run(["j"], FEEDS, options) == [-3]
    options.terminate = True
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate flag"):
        session.run(None, FEEDS, options)


def test_run_options_can_give_memory_back(monkeypatch):
    session, options, released = ours.InferenceSession(SOURCE), ours.RunOptions(), []
    monkeypatch.setattr(tw.Model, "release", lambda model: released.append(model))
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert session.run(["j"], FEEDS, options) == [-3] and len(released) == 1


def test_the_module_says_what_it_runs_on(ort):
    ort.disable_telemetry_events()
    ort.preload_dlls()
    ort.set_default_logger_severity(2)
    assert ort.get_device() == "CPU" and "CPUExecutionProvider" in ort.get_available_providers()
    assert tuple(map(int, ort.__version__.split("."))) >= (1, 17)
    with pytest.raises(RuntimeError, match="severity"):
        ort.set_default_logger_severity(7)


def test_what_is_not_offered_is_named():
    owners = [ours, ours.capi._pybind_state, ours.InferenceSession(SOURCE), ours.SessionOptions()]
    for owner, name in zip(owners, ["SparseTensor", "OrtDevice", "get_tuning_results", "add_provider"]):
        assert not hasattr(owner, name)
        with pytest.raises(tw.UnsupportedError, match=f"{name} is not offered by Tilewright"):
            getattr(owner, name)


def test_the_private_attributes_that_programs_read_are_there(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(SOURCE)
    session = ort.InferenceSession(path)
    assert (session._model_path, session._model_bytes) == (str(path), None)
    assert (session._providers, session._provider_options) == (session.get_providers(), session.get_provider_options())
    assert (session._inputs_meta, session._outputs_meta) == (session.get_inputs(), session.get_outputs())
    assert session._sess_options.intra_op_num_threads == 0
    assert ort.InferenceSession(SOURCE)._model_path is None


def test_omp_num_threads_is_ignored(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", str(usable_cores() + 1))
    assert ours.InferenceSession(SOURCE)._model.threads == usable_cores()


def test_a_seed_repeats_the_draws_of_later_sessions(monkeypatch):
    monkeypatch.setattr(ours.environment, "seed", None)
    nodes = [node("RandomNormalLike", "x"), node("RandomNormalLike", "x", "z")]
    source, draws = build(nodes, {"x": X}, outputs="y z").SerializeToString(), []
    for seed in (1, 1, 2):
        ours.set_seed(seed)
        draws.append(np.array(ours.InferenceSession(source).run(None, {"x": X})))
    assert (draws[0] == draws[1]).all() and (draws[0] != draws[2]).all() and (draws[0][0] != draws[0][1]).all()


def test_sequences_and_optionals_are_described_and_fed_alike():
    model = build([node("SequenceInsert", "s x"), node("OptionalHasElement", "o", "z")], {"x": X}, outputs="y z")
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, [2, 3])
    model.graph.input.append(helper.make_value_info("s", helper.make_sequence_type_proto(tensor)))
    model.graph.input.append(helper.make_value_info("o", helper.make_optional_type_proto(tensor)))
    actual, expected = (module.InferenceSession(model.SerializeToString()) for module in (ours, real))
    assert described(actual) == described(expected)
    for feeds in ({"x": X, "s": [X + 1]}, {"x": X, "s": [X, X], "o": X}):
        np.testing.assert_equal(actual.run(None, feeds), expected.run(None, feeds))


@pytest.mark.parametrize(
    ("source", "words"),
    [(build([node("Foo", "x")], {"x": X}).SerializeToString(), "Foo"), (b"\x14\0\0\0ORTM", "ORT format")],
    ids=["op", "format"],
)
def test_a_model_that_cannot_run_here_is_not_implemented(source, words):
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.NotImplemented, match=f"NOT_IMPLEMENTED : .*{words}"):
        ours.InferenceSession(source)
