"""The text of an explanation, from steps with made-up times."""

import numpy as np
import pytest

from tests.models import load, node
from tilewright.profiling import Explanation
from tilewright.runtime.step import Step

LONG_NAME = "/encoder/layers.11/blocks.3/模型/attention/output/dense/MatMul"
BANDS = ("Convolution", "Clamp") * 3 + ("Add",)
STEPS = [
    Step(("Reorder",), "reorder", "for Convolution+ReLU", shape=(1, 224, 224, 3), seconds=0.001),
    Step(
        ("Convolution", "ReLU"), "direct", "estimated 1.38x as fast as im2col", "stem", (1, 32, 112, 112), seconds=0.002
    ),
    Step(BANDS, "bands", "its maps stay in the cache", LONG_NAME, (1, 24, 56, 56), 400_000_000, seconds=0.008),
    Step(("Convolution",), "direct", name="middle", precision="int16", seconds=0.0005),
    Step(("Convolution",), "direct", name="head", shape=(1, 1000, 7, 7), seconds=0.0075),
    Step(("MatMul",), "pruned", name="classes", zeros=0.9, gain=2.5, seconds=0.0006),
    *[Step(("NonZero",), "numpy", "its shape depends on the data", is_host=True, seconds=0.0002)] * 2,
]


@pytest.fixture
def text(monkeypatch):
    def at_width(width, steps=STEPS):
        monkeypatch.setenv("COLUMNS", str(width))
        return str(Explanation(steps, 100e9, "avx2", 1))

    return at_width


def section(text, title):
    """Its lines below the title, as lists of words."""
    (found,) = (part for part in text.split("\n\n") if part.startswith(title))
    return [line.split() for line in found.splitlines()[1:]]


def test_no_line_is_wider_than_the_terminal(text):
    for width in range(10, 200):
        assert text(width).isascii() and max(map(len, text(width).splitlines())) <= width


def test_it_leads_with_the_time_by_algorithm(text):
    assert text(80).startswith("Time by algorithm\n")
    header, first, second, *_, total = section(text(80), "Time by algorithm")
    assert header == ["algorithm", "steps", "ms", "time", "of", "peak"]
    assert (first, second) == (["direct", "2", "9.500", "47.5%"], ["bands", "1", "8.000", "40.0%", "50%"])
    assert total == ["total", "8", "20.000", "100.0%", "20%"]


def test_the_slowest_steps_come_next_with_their_whole_names_and_reasons(text):
    assert text(80).split("\n\n")[1].startswith("Slowest steps\n")
    words = [word for line in section(text(80), "Slowest steps") for word in line]
    assert [word for word in words if word in ("8.000", "7.500", "2.000", "0.500")] == ["8.000", "7.500", "2.000"]
    assert f"{ascii(LONG_NAME)[1:-1]}: its maps stay in the cache" in " ".join(words)
    assert "for Conv+Relu" in " ".join(words)


@pytest.mark.parametrize("width", [40, 80, 200])
def test_every_step_keeps_its_ops_algorithm_and_time(text, width):
    lines = section(text(width), "Every step")
    assert "Conv+Clip+Conv+Clip+Conv+Clip+Add" in "".join(line[0] for line in lines)
    for step in STEPS:
        assert any(step.algorithm in line and f"{step.seconds * 1e3:.3f}" in line for line in lines)


def test_a_wide_terminal_gets_more_columns(text):
    assert section(text(40), "Every step")[0] == ["ops", "algorithm", "ms"]
    assert {"name", "output", "time", "zeros", "reason"} <= set(section(text(200), "Every step")[0])


def test_host_steps_are_counted_with_their_reason(text):
    assert "\nNonZero (2 steps): its shape depends on the data\n" in text(80)


def test_a_run_with_no_steps_says_so(text):
    assert text(80, []) == "This run has no steps."


def test_an_onnx_model_shows_the_types_of_its_own_nodes():
    x, constants = np.ones((4, 8), np.float32), {"w": np.ones((8, 8), np.float32), "b": np.ones(8, np.float32)}
    nodes = [node("Gemm", "x w b", "a", alpha=2.0), node("Relu", "a", "c"), node("MatMul", "c w")]
    explanation = load(nodes, {"x": x}, constants).explain(x)
    assert [line[0] for line in section(str(explanation), "Every step")[1:]] == ["Gemm+Relu", "MatMul"]
    assert explanation.steps[0].ops == ("MatMul", "Linear", "Add", "ReLU")
