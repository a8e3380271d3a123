"""`tilewright bench`, against the real peers and against stand-ins that misbehave."""

import json

import numpy as np
import pytest

import tilewright as tw
from tests.models import node
from tilewright.cli.measuring import engines
from tilewright.cli.measuring.engines import Engine


@pytest.fixture
def bench(command, colour_model):
    return lambda *options: command("bench", colour_model, "--shape", "2,3,9,11", "--seconds", 0, *options)


@pytest.mark.parametrize(("name", "module"), [("ONNX Runtime", "onnxruntime"), ("OpenVINO", "openvino")])
def test_each_installed_peer_is_timed_and_agrees(bench, name, module):
    if engines.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")
    status, stdout, stderr = bench("--json", "--threads", 1)
    assert (status, stderr) == (0, "")
    report = json.loads(stdout)
    assert (report["inputs"], report["threads"]) == ({"image": [2, 3, 9, 11]}, 1)
    ours, *peers = [engine for engine in report["engines"] if engine["precision"] == "f32"]
    (peer,) = [peer for peer in peers if peer["name"] == name]
    assert peer["relative_difference"] <= 1e-4
    assert peer["ratio"] == peer["seconds"] / ours["seconds"]
    assert report["ratio"] == min(peer["ratio"] for peer in peers)


def test_the_table_has_a_row_for_each_engine_and_a_verdict(bench):
    lines = bench().stdout.splitlines()
    assert "image float32[2, 3, 9, 11]" in lines[0]
    assert lines[3].startswith("Tilewright ")
    assert lines[4].startswith("ONNX Runtime ")
    assert any(line.startswith("Tilewright is ") for line in lines)


def test_openvino_gets_a_second_row_where_its_default_is_a_lower_precision(bench, monkeypatch):
    if engines.find_spec("openvino") is None:
        pytest.skip("openvino is not installed")
    bench()  # Imports OpenVINO with its telemetry off.
    import openvino

    asked = []

    class Core(openvino.Core):
        """A CPU that prefers bfloat16."""

        def get_property(self, device, name):
            return openvino.Type.bf16

        def compile_model(self, model, device, settings):
            asked.append(settings["INFERENCE_PRECISION_HINT"])
            return super().compile_model(model, device, settings)

    monkeypatch.setattr(openvino, "Core", Core)
    rows = json.loads(bench("--json").stdout)["engines"]
    assert [row["precision"] for row in rows if row["name"] == "OpenVINO"] == asked == ["f32", "bf16"]


def test_a_missing_or_failing_peer_is_left_out_with_the_reason(bench, monkeypatch):
    def fail(*_):
        raise RuntimeError("no such op")

    monkeypatch.setattr(engines, "PEERS", {"Absent": ("no_such_engine", fail), "Broken": ("numpy", fail)})
    report = json.loads(bench("--json").stdout)
    assert report["ratio"] is None
    assert report["skipped"] == {"Absent": "it is not installed", "Broken": "it failed: no such op"}
    assert "Broken was left out: it failed: no such op" in bench().stdout


def test_a_peer_that_disagrees_draws_a_warning(bench, monkeypatch):
    def start(name, *_):
        return [Engine(name, "1.0", lambda: [np.full((2, 3), np.nan)])]

    monkeypatch.setattr(engines, "PEERS", {"Wrong": ("numpy", start)})
    status, stdout, stderr = bench("--json")
    assert status == 0
    assert json.loads(stdout)["engines"][1]["difference"] is None
    assert "differ from Wrong's" in stderr


def test_a_gap_is_judged_by_the_model_in_float64(bench, monkeypatch):
    def start(name, source, feeds, threads):
        outputs = [y * 1.001 for y in tw.load(source).run(feeds).values()]
        return [Engine(name, "1.0", lambda: outputs)]

    monkeypatch.setattr(engines, "PEERS", {"Rough": ("numpy", start)})
    ours, theirs = (engine["distance_from_float64"] for engine in json.loads(bench("--json").stdout)["engines"])
    assert ours < 1e-6 and theirs == pytest.approx(1e-3, rel=0.01)
    _, stdout, stderr = bench()
    assert "From float64" in stdout
    assert "Rough 1.0e-03: Tilewright is closer." in " ".join(stderr.split())


@pytest.mark.parametrize(
    ("options", "word"),
    [([], "--shape image=1,3,224,224"), (["--shape", "1,4,8,8"], "'image'"), (["--seconds", "nan"], "--seconds")],
)
def test_a_mistake_is_named(refusal, colour_model, options, word):
    assert word in refusal("bench", colour_model, *options)


def test_a_quantised_file_is_judged_by_its_own_bound(command, write_model, monkeypatch):
    nodes = [node("QuantizeLinear", "x s z", "q"), node("QLinearMatMul", "q s z w s w_zero s z", "p")]
    weights = {"s": np.array(0.05, np.float32), "z": np.array(128, np.uint8), "w_zero": np.array(0, np.int8)}
    weights["w"] = np.arange(-60, 60, dtype=np.int8).reshape(24, 5) // 9
    path = write_model([*nodes, node("DequantizeLinear", "p s z")], {"x": [3, 24]}, ["y"], weights)

    def peer(factor):
        def start(name, source, feeds, threads):
            outputs = [y * factor for y in tw.load(source).run(feeds).values()]
            return [Engine(name, "1.0", lambda: outputs)]

        monkeypatch.setattr(engines, "PEERS", {"Peer": ("numpy", start)})
        return command("bench", path, "--seconds", 0, "--json")

    _, stdout, stderr = peer(1.01)
    ours, theirs = json.loads(stdout)["engines"]
    assert (ours["precision"].startswith("int"), theirs["precision"], stderr) == (True, "int8", "")
    stderr = " ".join(peer(0.7).stderr.split())
    assert stderr.startswith("Note: ") and "saturate" in stderr and "Tilewright is closer." in stderr
