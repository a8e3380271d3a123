"""A pickle holds all that a model or a layer was made from, and nothing of the machine that made it."""

import copy
import pickle
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.models import branch, build, either, node
from tests.reference import assert_close
from tests.service.harness import image, lines_of, network


def travelled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("external", [False, True])
def test_a_model_needs_its_files_neither_to_leave_nor_to_arrive(tmp_path, external):
    (folder := tmp_path / "model").mkdir()
    onnx.save(network(), folder / "m.onnx", save_as_external_data=external, size_threshold=0)
    assert len(list(folder.iterdir())) == 1 + external
    model = tw.load(folder / "m.onnx")
    shutil.rmtree(folder)
    np.testing.assert_array_equal(travelled(travelled(model))(image()), model(image()))


def test_external_data_in_branches_and_attributes_travels_too(tmp_path):
    values = np.arange(600, dtype=np.float32)
    then = branch([node("Add", "shifted inner", "sum")], "sum", {"inner": values})
    nodes = [
        node("Constant", "", "shift", value=numpy_helper.from_array(2 * values)),
        node("Add", "x shift", "shifted"),
        either("flag", then, node("Neg", "shifted", "negated")),
    ]
    inputs = {"x": values, "flag": np.array(True)}
    onnx.save(build(nodes, inputs), tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    np.testing.assert_array_equal(travelled(tw.load(tmp_path / "m.onnx"))(*inputs.values()), 4 * values)


def test_options_travel_and_default_threads_are_found_on_arrival(model_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", "5")
    default, chosen = tw.load(model_path), tw.load(model_path, threads=3, exact=True, outputs=["active"])
    monkeypatch.setenv("TILEWRIGHT_THREADS", "2")
    assert (default.threads, travelled(default).threads, travelled(chosen).threads) == (5, 2, 3)
    assert travelled(chosen).outputs == chosen.outputs
    np.testing.assert_array_equal(travelled(chosen)(image()), chosen(image()))


def test_a_pickle_is_the_size_of_the_source_and_runs_do_not_change_it(model_path):
    model = tw.load(model_path)
    before = pickle.dumps(model)
    model(image())
    assert pickle.dumps(model) == before and len(before) < model_path.stat().st_size + 500


def test_pickles_work_on_another_type_of_cpu(model_path, tmp_path):
    things = [tw.load(model_path), tw.Conv(image(3).repeat(8, 0), padding=1)]
    expected = [thing(image()) for thing in things]
    (tmp_path / "things").write_bytes(pickle.dumps(things))
    script = """
        import pickle
        model, layer = pickle.load(open(sys.argv[1], "rb"))
        np.savez(sys.argv[2], model(image()), layer(image()))
        print(layer.explain(image()).target)
    """
    assert lines_of(script, tmp_path / "things", tmp_path / "out.npz", TILEWRIGHT_ISA="baseline") == ["baseline"]
    with np.load(tmp_path / "out.npz") as results:
        for result, wanted in zip(results.values(), expected, strict=True):
            assert_close(result, wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_layer_keeps_its_type_and_every_option(dtype):
    random = np.random.default_rng(0)
    weight, bias, x = (random.standard_normal(shape).astype(dtype) for shape in [(3, 2, 4, 6), (6,), (1, 9, 9, 8)])
    padding = [[1, 2], 0]
    window = {"stride": (2, 1), "padding": padding, "dilation": (1, 2), "groups": 2}
    layer = tw.Conv(weight, bias, **window, activation="relu", data_format="NXC", weights_format="XIO", threads=3)
    weight[:], padding[0][0] = 0, 5
    for twin in (travelled(layer), copy.deepcopy(layer)):
        assert twin(x).dtype == dtype and twin(x).tobytes() == layer(x).tobytes() and twin(x).any()
        assert twin.explain(x).threads == 3


@pytest.mark.parametrize("kind", ["model", "layer"])
def test_another_format_is_refused_by_its_version(model_path, monkeypatch, kind):
    with monkeypatch.context() as patch:
        patch.setattr("tilewright.support.pickling.VERSION", 2)
        data = pickle.dumps(tw.load(model_path) if kind == "model" else tw.Conv(image(3)))
    with pytest.raises(tw.UnsupportedError, match=f"{kind} was pickled in format 2, .* reads format 1"):
        pickle.loads(data)
