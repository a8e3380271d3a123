"""Activations and norms that arrive in pieces become one op, and near misses stay as they are."""

import math

import numpy as np
import pytest

from tests.models import check, load, node, steps
from tests.reference import assert_close, random
from tilewright.compiler.program import Program

X = random(2, 5, 19) * 3
NUMBERS = {"root": 2**0.5, "unroot": 0.5**0.5, "half": 0.5, "zero": 0, "one": 1, "two": 2, "three": 3, "six": 6}
CONSTANTS = {name: np.float32(value) for name, value in {**NUMBERS, "sixth": 1 / 6, "tiny": 1e-3}.items()}
GATE = "Div x root>a; Erf a>b; Add b one>g"
CLIP = "Add x three>a; Clip a zero six>g"
CENTRE = "ReduceMean x>m; Sub x m>d"
SCALE = "ReduceMean s>v; Add v tiny>e; Sqrt e>r; Div d r>y"


def kinds(text, outputs="y", axes=(-1,)):
    """Check the lines "Op inputs>output" against ONNX Runtime, and give the operators that the passes leave."""
    nodes = []
    for line in text.split("; "):
        kind, (inputs, output) = line.split()[0], line.split(maxsplit=1)[1].split(">")
        nodes.append(node(kind, inputs, output, **({"axes": axes} if kind == "ReduceMean" else {})))
    program: Program = check(nodes, {"x": X}, CONSTANTS, outputs, opset=17)._runner.units.scheduled.programs[0].program
    return [type(each.operator).__name__ for each in program.nodes]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"{GATE}; Mul x g>p; Mul p half>y", "GELU"),
        (f"{GATE}; Mul half x>p; Mul p g>y", "GELU"),
        (f"{GATE}; Mul g half>p; Mul x p>y", "GELU"),
        ("Mul x unroot>a; Erf a>b; Add one b>g; Mul g x>p; Div p two>y", "GELU"),
        (f"{CLIP}; Mul x g>p; Div p six>y", "HardSwish"),
        (f"{CLIP}; Mul g sixth>p; Mul p x>y", "HardSwish"),
        (f"{CENTRE}; Pow d two>s; {SCALE}", "Standardise"),
        (f"{CENTRE}; Mul d d>s; {SCALE}", "Standardise"),
    ],
)
def test_a_spelled_out_op_is_joined(text, kind):
    assert kinds(text) == [kind]


@pytest.mark.parametrize("axes", [(1,), (0, 2), (-1, 1)])
def test_a_layer_norm_is_joined_over_any_axes(axes):
    assert kinds(f"{CENTRE}; Pow d two>s; {SCALE}", axes=axes) == ["Standardise"]


@pytest.mark.parametrize(
    ("text", "outputs"),
    [
        (f"{GATE}; Mul x g>p; Mul p three>y", "y"),
        (f"{GATE}; Mul x g>p; Div half p>q; Tanh q>y", "y"),
        (f"{GATE}; Mul x g>p; Mul p half>y", "y g"),
        (f"{GATE}; Mul a g>p; Mul p half>y", "y"),
        ("Add x two>a; Clip a zero six>g; Mul x g>p; Div p six>y", "y"),
        (f"{CENTRE}; Pow d two>s; {SCALE}", "y m"),
        (f"{CENTRE}; Mul x x>s; {SCALE}", "y"),
    ],
)
def test_a_near_miss_or_a_shared_inner_tensor_is_left_alone(text, outputs):
    assert len(kinds(text, outputs)) == text.count(">")


@pytest.mark.parametrize(("root", "count"), [(2**0.5, 1), (1.4142134, 5)])
def test_in_float64_only_an_exact_constant_makes_a_gelu(root, count):
    nodes = [node("Div", "x root", "a"), node("Erf", "a", "b"), node("Add", "b one", "g")]
    nodes += [node("Mul", "x g", "p"), node("Mul", "p half")]
    x = X.astype(np.float64)
    model = load(nodes, {"x": x}, {"root": root, "one": 1.0, "half": 0.5})
    assert len(model._runner.units.scheduled.programs[0].program.nodes) == count
    assert_close(model(x), x * (1 + np.vectorize(math.erf)(x / root)) / 2, 1e-13)


def test_a_convolution_that_is_split_and_joined_again_is_written_in_place():
    nodes = [
        node("Conv", "x w", "c"),
        node("Split", "c", "a b", axis=1),
        node("Conv", "b v", "d"),
        node("Concat", "a b d", "e", axis=1),
        node("Conv", "e u"),
    ]
    x, weights = random(1, 4, 5, 5), {"w": random(6, 4, 1, 1), "v": random(3, 3, 1, 1), "u": random(2, 9, 1, 1)}
    assert steps(check(nodes, {"x": x}, weights, opset=17), x) == ["Convolution"] * 3
