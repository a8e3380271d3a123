"""The benchmarks build their models and print their tables. No test looks at a time."""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks import quantised, speed, startup
from tilewright.cli.measuring import comparison
from tilewright.cli.measuring.accuracy import Difference
from tilewright.cli.measuring.comparison import Comparison, Timing
from zoo import deployed
from zoo.network import Network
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


def test_the_table_rates_each_model_against_its_faster_float32_peer():
    def compared(ours, first, second, gap):
        peers = [("A", "f32", first, gap), ("B", "f32", second, 0), ("B", "bf16", 1, 0.1)]
        results = [
            Timing(name, "1.0", precision, milliseconds / 1000, Difference(difference, difference))
            for name, precision, milliseconds, difference in [("Ours", "f32", ours, 0), *peers]
        ]
        return Comparison(results[0], results[1:], {})

    results = {"unet": compared(2, 8, 9, 1e-6), "csp": compared(3, 4, 3, 1e-3), "yolo": compared(1, 5, 6, 0)}
    versions, table, second_table, problem = speed.report({(name, 1): result for name, result in results.items()})
    assert versions == "Ours 1.0, A 1.0, B 1.0"
    assert table.splitlines() == [
        "| Model | Threads | Ours (ms) | A (ms) | B (ms) | B bf16 (ms) | Ratio | Difference |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |",
        "| unet | 1 | 2.00 | 8.00 | 9.00 | 1.00 | 4.00 | 1.0e-06 |",
        "| csp | 1 | 3.00 | 4.00 | 3.00 | 1.00 | 1.00 | 1.0e-03 |",
        "| geometric mean | 1 |  |  |  |  | 2.00 |  |",
    ]
    assert second_table.splitlines()[2:] == ["| yolo | 1 | 1.00 | 5.00 | 6.00 | 1.00 | 5.00 | 0.0e+00 |"]
    assert problem.startswith("csp differs from A")


def test_the_speed_benchmark_runs(capsys):
    speed.main(["resnet18"], threads=[1], seconds=0)
    assert "\n| resnet18 | 1 | " in capsys.readouterr().out


def test_the_quantised_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setattr(comparison, "PAUSE_SECONDS", 0)
    net = Network((1, 8, 8, 8))
    source, x = net.serialize(net.conv(net.INPUT, 8)), np.ones(net.shape, np.float32)
    monkeypatch.setattr(quantised, "build", lambda name: (source, x))
    quantised.main(["unet.qdq"], threads=[1], seconds=0)
    assert "\n| unet.qdq | 1 | " in capsys.readouterr().out


def test_the_startup_benchmark_runs(capsys):
    startup.main(["resnet18"], rounds=1)
    titles = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert titles == ["| ONNX Runtime", "| Tilewright, warm kernel cache", "| Tilewright, empty kernel cache"]
