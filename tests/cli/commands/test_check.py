"""`tilewright check`."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import build, either, node

X = {"x": np.ones((2, 3), np.float32)}


def save(name, nodes, constants=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(build(nodes, X, constants).SerializeToString())
    return name


def test_a_model_that_loads_passes(command):
    expected = "a.onnx: loads. No op would run in NumPy.\n1 of 1 model loads.\n"
    assert command("check", save("a.onnx", [node("Relu", "x")])) == (0, expected, "")


def test_host_steps_are_named_also_in_branches_but_shape_arithmetic_is_not(command):
    sizes = [node("Shape", "x", "shape"), node("Unique", "shape", "axes")]
    nodes = [node("IsNaN", "x", "c"), either("c", node("Unique", "x", "a"), node("Unique", "x", "b"), "found")]
    outcome = command("check", save("a.onnx", [*sizes, *nodes, node("Add", "found axes")]))
    assert outcome.status == 0 and "These ops would run in NumPy: Unique (2 times)." in outcome.stdout


def test_a_folder_is_searched_and_any_failure_sets_the_status(command):
    save("models/good.onnx", [node("Relu", "x")])
    save("models/inner/layout.onnx", [node("com.microsoft.nchwc.Conv", "x")])
    save("models/inner/odd.ONNX", [node("Foo", "x", "a"), node("Foo", "a", "b"), node("Bar", "b")])
    Path("models/notes.txt").write_text("not a model")
    Path("models/text.onnx").write_text("not a model")
    status, stdout, _ = command("check", "models", "absent.onnx")
    good, layout, odd, text, absent, total = stdout.splitlines()
    assert (status, total) == (1, "1 of 5 models load.") and "good.onnx: loads." in good
    assert "refused: " in layout and "Use the original model" in layout
    assert "Foo (2 times), Bar. Export the model without them" in odd
    assert "cannot be loaded: it is not an ONNX model" in text and "no such file" in absent


def test_a_folder_without_models_does_not_pass(refusal):
    Path("empty").mkdir()
    assert "holds no .onnx" in refusal("check", "empty")


def body(*nodes):
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("item", "result")]
    return helper.make_graph(nodes, "body", ports[:1], ports[1:])


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Trilu", "x")],
        [node("NonZero", "x")],
        [node("Unique", "x")],
        [node("RandomUniformLike", "x", seed=1.0)],
        [node("Scan", "x", body=body(node("Neg", "item", "result")), num_scan_inputs=1)],
        [
            node("SplitToSequence", "x", "rows"),
            node("SequenceMap", "rows", "mapped", body=body(node("Neg", "item", "result"))),
            node("ConcatFromSequence", "mapped", axis=0),
        ],
    ],
)
def test_the_host_steps_are_those_that_explain_shows(command, nodes):
    verdict = command("check", save("a.onnx", nodes)).stdout.splitlines()[0]
    named = verdict.partition("would run in NumPy: ")[2].rstrip(".").split(", ")
    steps = tw.load("a.onnx").explain(X["x"]).steps
    assert set(filter(None, named)) == {name for step in steps if step.is_host for name in step.onnx_types}
