"""The zoo's seeded models are valid, and keep their values in range."""

import numpy as np
import onnx
import onnxruntime
import pytest

from zoo import deployed
from zoo.suite import MODELS, build


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_is_valid_and_keeps_its_values_in_range(name):
    source, x = build(name)
    (y,) = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    assert 0.01 < y.std() < 100


@pytest.mark.parametrize("name", deployed.WRITTEN)
def test_each_written_deployed_architecture_depends_on_its_input(name):
    source, x = deployed.build(name)
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    (y,), (other,) = (session.run(None, {"x": image}) for image in (x, -x))
    assert 0.1 < (y - other).std() < 100


def test_an_export_keeps_its_values_in_range_and_replaces_its_older_file(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(deployed, "EXPORTS", tmp_path)
    monkeypatch.setitem(deployed.SHAPES, "regnet_y", (1, 3, 64, 64))
    (tmp_path / "regnet_y-outdated.onnx").touch()
    source, x = deployed.build("regnet_y")
    (y,) = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    assert 0.5 < y.std() < 2
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [source]


def test_sparsity_zeroes_that_share_of_the_pointwise_weights():
    weights = map(onnx.numpy_helper.to_array, onnx.load_from_string(build("mobilenet_v1", 0.8)[0]).graph.initializer)
    pointwise = np.concatenate([weight.ravel() for weight in weights if weight.shape[2:] == (1, 1)])
    assert np.mean(pointwise == 0) == pytest.approx(0.8, abs=0.01)
