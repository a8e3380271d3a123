"""The matcher of patterns, and the activations that it joins."""

import numpy as np
import pytest

from tests.models import build, check, node
from tests.reference import random
from tilewright.compiler.editor import Editor
from tilewright.compiler.matching import AnyOf, Apply, Constant, Tensor
from tilewright.compiler.passes import optimise
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.ops.operator import KINDS

X = {"x": random(3, 19) * 3}
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "root": 2**0.5, "sixth": 1 / 6}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
ERF = [node("Div", "x root", "a"), node("Erf", "a", "e"), node("Add", "one e", "gate")]
CLIP = [node("Add", "x three", "a"), node("Clip", "a zero six", "gate")]


def program_of(nodes, outputs="y"):
    return import_model(build(nodes, X, CONSTANTS, outputs), Storage(None)).program


def kinds(program):
    return [type(each.operator).__name__ for each in program.nodes]


@pytest.mark.parametrize(
    ("nodes", "kind"),
    [
        ([*ERF, node("Mul", "x gate", "p"), node("Mul", "p half")], "GELU"),
        ([*ERF, node("Mul", "half x", "p"), node("Mul", "p gate")], "GELU"),
        ([*ERF, node("Div", "gate two", "p"), node("Mul", "x p")], "GELU"),
        ([*CLIP, node("Mul", "gate x", "p"), node("Div", "p six")], "HardSwish"),
        ([*CLIP, node("Mul", "gate sixth", "p"), node("Mul", "p x")], "HardSwish"),
        ([*ERF, node("Mul", "x gate", "p"), node("Mul", "p sixth")], None),
        ([*ERF, node("Mul", "e gate", "p"), node("Mul", "p half")], None),
        ([*ERF, node("Mul", "x gate", "p"), node("Div", "two p")], None),
    ],
)
def test_an_activation_is_joined_in_any_order_and_a_near_miss_is_not(nodes, kind):
    found = kinds(optimise(program_of(nodes)))
    assert found == [kind] if kind else len(found) == len(nodes)
    if kind:
        check(nodes, X, CONSTANTS)


@pytest.mark.parametrize(
    ("shared", "expected"), [(False, ["Sigmoid", "Multiply"]), (True, ["Sigmoid", "SiLU"])], ids=["own", "shared"]
)
def test_only_a_shared_node_may_have_readers_outside_the_pattern(shared, expected):
    x = Tensor()
    silu = Apply("Multiply", x, Apply("Sigmoid", x, shared=shared))
    editor = Editor(program_of([node("Sigmoid", "x", "s"), node("Mul", "s x")], "y s"))
    for match in editor.matches(silu):
        editor.replace(match, KINDS["SiLU"](), [match[x]])
    assert kinds(editor.program()) == expected


def test_a_replacement_may_hold_new_nodes_and_constants():
    x, factor, bias = Tensor(), Constant(), Tensor()
    pattern = Apply("Divide", x, factor, AnyOf(bias, None))
    editor = Editor(program_of([node("Div", "x two")]))
    for match in editor.matches(pattern):
        assert bias not in match
        same = editor.add(KINDS["Identity"](), [match[x]], match.ops)
        editor.replace(match, KINDS["Multiply"](), [same, np.asarray(1 / match.value(factor))])
    program = editor.program()
    program.check()
    assert kinds(program) == ["Identity", "Multiply"]
    assert program.constants[program.nodes[1].inputs[1]] == 0.5
