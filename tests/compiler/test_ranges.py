"""After a model is warmed for some sizes, no run at those sizes lowers anything, or else a warning has said why."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import build, check_each, either, load, node
from tests.reference import random
from tilewright.cli import main
from tilewright.compiler.template_builder import TemplateBuilder

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def lowered(monkeypatch):
    calls, original = [], TemplateBuilder.build
    monkeypatch.setattr(TemplateBuilder, "build", lambda *given: calls.append(given) or original(*given))
    return calls


def assert_covered(model, shapes, cases, lowered):
    model.warm(shapes)
    lowered.clear()
    for inputs in cases:
        model(*inputs)
    assert not lowered


def loop(trip_count, step, scanned=()):
    """A Loop over the state x, whose `step` makes "next" of "state"."""
    types = {"i": TensorProto.INT64, "go": TensorProto.BOOL}
    inputs = [helper.make_tensor_value_info(name, kind, []) for name, kind in types.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("again", "next", *scanned)]
    state = helper.make_empty_tensor_value_info("state")
    body = helper.make_graph([node("Identity", "go", "again"), step], "body", [*inputs, state], outputs)
    return node("Loop", f"{trip_count} _ x", "last", body=body)


def test_both_branches_are_covered_and_so_is_what_follows_them(lowered):
    nodes = [either("c", node("Concat", "x x", "a", axis=0), node("Neg", "x", "b"), "t"), node("Abs", "t")]
    model = load(nodes, {"x": random(3), "c": np.array(True)})
    cases = [(random(n), np.array(c)) for n in (1, 4, 17, 33, 70) for c in (True, False)]
    assert_covered(model, {"x": ((1, 70),)}, cases, lowered)


def test_a_count_is_covered_from_zero_to_its_bound(lowered):
    model = load([node("NonZero", "x", "n"), node("Neg", "n")], {"x": random(9)})
    cases = [(np.float32(np.arange(150) < count),) for count in (0, 1, 2, 8, 33, 150)]
    assert_covered(model, {"x": ((100, 150),)}, cases, lowered)


def test_a_loop_is_covered_while_its_state_grows(lowered):
    nodes = [loop("times", node("Concat", "state x", "next", axis=0)), node("Neg", "last")]
    model = load(nodes, {"x": random(3)}, {"times": np.int64(12)})
    assert_covered(model, {"x": ((1, 20),)}, [(random(n),) for n in (1, 2, 9, 20)], lowered)


def test_a_loop_of_any_length_is_covered_if_its_shapes_repeat(lowered):
    model = load([loop("n", node("Neg", "state", "next")), node("Abs", "last")], {"x": random(3), "n": np.array(1)})
    assert_covered(
        model, [{"x": (3,)}, {"x": (200,)}], [(random(m), np.array(n)) for m in (3, 200) for n in (0, 9)], lowered
    )


def test_what_is_only_sampled_or_guessed_gives_a_warning():
    with pytest.warns(UserWarning, match="only sampled.*NumPy"):
        load([node("Unique", "x", "u"), node("Neg", "u")], {"x": random(9)}).warm({"x": (9,)})
    with pytest.warns(UserWarning, match=r"guessed: x \[1, 64\]"):
        load([node("Neg", "x")], {"x": random(1, 9)}).warm()


def test_a_sample_that_is_refused_is_an_error():
    model = load([node("Add", "x three")], {"x": random(3)}, {"three": random(3)})
    with pytest.raises(tw.InvalidArgumentError, match="do not broadcast"):
        model.warm([{"x": (3,)}, {"x": (4,)}])


def test_ranges_that_need_too_many_templates_are_refused_after_a_few(lowered):
    with pytest.raises(tw.InvalidArgumentError, match="Narrow the ranges"):
        load([node("DFT", "x")], {"x": random(1, 4, 1)}, opset=17).warm({"x": (1, (1, 6000), 1)})
    assert len(lowered) <= 8


def test_the_command_takes_several_samples(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(build([node("Neg", "x")], {"x": random(3)}).SerializeToString())
    for size in (3, 200):
        np.savez(f"{size}.npz", x=random(size))
    for samples in (["3.npz", "200.npz"], ["--shape", "3", "--shape", "200"]):
        with pytest.raises(SystemExit):
            main(["warm", "m.onnx", *samples])
        assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[:2]] == ["float32[3]", "float32[200]"]


@pytest.mark.parametrize(
    "padding",
    [
        [node("Neg", "n", "m"), node("Mod", "m eight", "r")],
        [node("Neg", "n", "m"), node("Mod", "m eight", "f", fmod=1), node("Add", "f eight", "r")],
        [node("Neg", "n", "m"), node("Div", "m eight", "q"), node("Neg", "q", "r")],
        [node("Neg", "n", "m"), node("BitwiseAnd", "m seven", "r")],
        [node("BitwiseAnd", "back n", "r")],
        [node("Mod", "n back", "m"), node("Neg", "m", "r")],
    ],
)
def test_padding_to_a_multiple_pins_no_size(padding, lowered):
    nodes = [node("Shape", "x", "n"), *padding, node("Concat", "zero r", "pads", axis=0), node("Pad", "x pads")]
    check_each(
        nodes, [{"x": random(n)} for n in range(40, 57)], {"eight": [8], "seven": [7], "back": [-8], "zero": [0]}
    )
    assert len(lowered) <= 3
