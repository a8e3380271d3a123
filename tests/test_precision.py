"""`precision` reaches the selector from every entry point, and is refused where it cannot be meant."""

import json
import pickle

import numpy as np
import pytest

import tilewright as tw
import tilewright.onnxruntime as ort
from tests import reference
from tests.graph.building import NCX, call, f32, graph_of
from tests.models import build, node
from tests.reference import assert_close, random
from tilewright.cli import main
from tilewright.cli.measuring import comparison
from tilewright.graph import Op
from tilewright.jit.target import host_targets
from tilewright.model import fingerprint

X, WEIGHTS = random(1, 256, 12, 12), random(256, 256, 1, 1)
SOURCE = build([node("Conv", "x w")], {"x": X}, {"w": WEIGHTS}).SerializeToString()
IDENTITY = np.ones((256, 1, 1, 1), np.float32)


@pytest.fixture(autouse=True)
def where_int16_gains(monkeypatch):
    if "avx2" not in [target.name for target in host_targets()]:
        pytest.skip("16-bit products gain only on x86")
    monkeypatch.setenv("TILEWRIGHT_ISA", "avx2")


def partition(**options):
    inputs = [f32(0, X.shape), f32(1, WEIGHTS.shape, property="constant")]
    attributes = NCX | {"pads_begin": [0, 0], "pads_end": [0, 0]}
    (only,) = graph_of(Op(0, "Convolution", inputs, [f32(2)], **attributes)).get_partitions()
    return call(only.compile(only.input_ports, only.output_ports, **options), X, WEIGHTS)


ENTRY_POINTS = {
    "load": lambda **options: tw.load(SOURCE, **options)(X),
    "a pickled model": lambda **options: pickle.loads(pickle.dumps(tw.load(SOURCE, **options)))(X),
    "conv": lambda **options: tw.conv(X, WEIGHTS, **options),
    "a pickled Conv": lambda **options: pickle.loads(pickle.dumps(tw.Conv(WEIGHTS, **options)))(X),
    "conv_transpose": lambda **options: tw.conv_transpose(X, WEIGHTS.swapaxes(0, 1), **options),
    "separable_conv": lambda **options: tw.separable_conv(X, IDENTITY, WEIGHTS, **options),
    "a partition": partition,
}


def assert_rounded(result):
    """16-bit operands lose more than float32 does, and stay within their own bound."""
    expected = reference.conv(X, WEIGHTS)
    assert 1e-5 < np.abs(result - expected).max() / np.abs(expected).max() < 2e-3


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_only_fast_rounds(name):
    assert_rounded(ENTRY_POINTS[name](precision="fast"))
    assert_close(ENTRY_POINTS[name](), reference.conv(X, WEIGHTS), 2e-6)


@pytest.mark.parametrize("name", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "bf16"}, "precision is 'bf16', but must be 'float32' or 'fast'"),
        ({"precision": True}, "precision is True"),
        ({"precision": "fast", "exact": True}, "'fast'.* exact"),
    ],
    ids=["unknown", "no name", "exact"],
)
def test_a_bad_precision_is_named(name, options, cause):
    with pytest.raises(tw.InvalidArgumentError, match=cause):
        ENTRY_POINTS[name](**options)


def test_a_folder_job_tells_the_precisions_apart():
    default, named, fast = (fingerprint(tw.load(SOURCE, precision=each)) for each in (None, "float32", "fast"))
    assert default == named != fast


def test_the_variable_reaches_sessions_alone(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_PRECISION", "fast")
    assert_rounded(ort.InferenceSession(SOURCE).run(None, {"x": X})[0])
    assert_close(tw.load(SOURCE)(X), reference.conv(X, WEIGHTS), 2e-6)
    monkeypatch.setenv("TILEWRIGHT_PRECISION", "half")
    with pytest.raises(tw.InvalidArgumentError, match="TILEWRIGHT_PRECISION is 'half'"):
        ort.InferenceSession(SOURCE)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "PAUSE_SECONDS", 0)
    (tmp_path / "model.onnx").write_bytes(SOURCE)
    np.save("x.npy", X)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        output = capsys.readouterr()
        return output.err if stop.value.code else output.out

    return run


def test_the_commands_take_it(command):
    command("run model.onnx x.npy -o y.npz --precision fast")
    assert_rounded(np.load("y.npz")["y"])
    assert "(int16)" in command("explain model.onnx x.npy --precision fast")
    assert "int16" in command("conv --input 1,256,12,12 --weight 256,256,1,1 --precision fast")
    command("compile model.onnx x.npy -o fast.tw --precision fast")
    assert_rounded(tw.load("fast.tw")(X))
    for line in ["warm model.onnx x.npy", "bench model.onnx x.npy", "conv --input 1,2,3 --weight 2,2,1"]:
        assert "cannot go with exact" in command(f"{line} --precision fast --exact")
    assert "--precision is 'half'" in command("exec --precision half -m this")


def test_bench_shows_the_other_precision_beside_the_one_that_it_judges(command):
    plain, fast, exact = (
        json.loads(command(f"bench model.onnx x.npy --seconds 0 --json {flag}"))
        for flag in ("", "--precision fast", "--exact")
    )
    assert (plain["engines"][0]["precision"], plain["other_precision"]["precision"]) == ("f32", "fast")
    assert (fast["engines"][0]["precision"], fast["other_precision"]["precision"]) == ("fast", "f32")
    assert 1e-5 < plain["other_precision"]["relative_difference"] < 2e-3
    assert exact["other_precision"] is None
    assert "--precision fast is " in command("bench model.onnx x.npy --seconds 0")
