"""The graph editor keeps uses and specs up to date, and checks and dumps the graph after each pass."""

import numpy as np
import pytest

from tests.models import build, node, run
from tests.reference import random
from tilewright.compiler.editor import Editor
from tilewright.compiler.inference import Inference
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.ops.operator import KINDS, Spec

X = {"x": random(2, 3)}
CHAIN = [node("Exp", "x", "e"), node("Mul", "e two", "m"), node("Tanh", "m")]
TWO = {"two": np.float32(2)}


def editor_of(nodes, outputs="y", shaped=False):
    program = import_model(build(nodes, X, TWO, outputs), Storage(None)).program
    specs = Inference(program).specs({program.inputs[0]: Spec(np.dtype(np.float32), (2, 3))})
    return Editor(program, specs if shaped else None)


def kinds(nodes):
    return [each and type(each.operator).__name__ for each in nodes]


def test_a_node_and_its_constant_go_with_their_last_use():
    editor = editor_of(CHAIN)
    x = editor.program().inputs[0]
    for tanh in editor.visit(KINDS["Tanh"]):
        editor.replace(tanh, KINDS["Sigmoid"](), [x])
        assert kinds(editor.readers(x)) == ["Exp", "Sigmoid"]
    assert kinds(editor.readers(x)) == kinds(editor.nodes()) == ["Sigmoid"]
    assert not editor.program().constants


@pytest.mark.parametrize("shaped", [False, True])
def test_arithmetic_on_a_constant_of_rank_0_gives_a_new_constant(shaped):
    editor = editor_of(CHAIN, shaped=shaped)
    for product in editor.visit(KINDS["Multiply"]):
        x, two = product.reads
        editor.replace(product, KINDS["Divide"](), [x, 1 / editor.constants[two]])
    editor.program().check()
    assert [value.tolist() for value in editor.program().constants.values()] == [0.5]


def test_each_input_and_each_output_is_a_use():
    editor = editor_of([node("Exp", "x", "e"), node("Mul", "e e")], "y e")
    e = editor.outputs[1]
    assert kinds(editor.readers(e)) == ["Multiply", "Multiply", None]
    assert editor.only_reader(e) is None and editor.sole_writer(e) is None
    assert not editor.is_closed(editor.nodes(), editor.outputs[0])


@pytest.mark.parametrize(("shaped", "expected"), [(False, ["Exp", "Tanh"]), (True, ["Exp", "Multiply", "Tanh"])])
def test_an_output_follows_replaced_uses_only_before_inference(shaped, expected):
    editor = editor_of(CHAIN, "y m", shaped)
    for product in editor.visit(KINDS["Multiply"]):
        editor.replace_uses(product.outputs[0], product.reads[0])
    assert kinds(editor.nodes()) == expected
    assert kinds([editor.writer(editor.nodes()[-1].reads[0])]) == ["Exp"]
    assert kinds([editor.writer(editor.outputs[1])]) == expected[-2:-1]


def test_a_new_tensor_gets_its_spec_from_its_operator():
    editor = editor_of(CHAIN, shaped=True)
    for tanh in editor.visit(KINDS["Tanh"]):
        mask = editor.add(KINDS["Less"](), [tanh.reads[0], np.zeros((4, 1, 1), np.float32)], tanh.ops)
        assert editor.specs[mask] == Spec(np.dtype(bool), (4, 2, 3))
    assert kinds(editor.nodes()) == ["Exp", "Multiply", "Tanh"]


@pytest.mark.parametrize("shaped", [False, True])
def test_a_pass_that_breaks_the_graph_is_named(shaped):
    def read_the_future(editor):
        for exp in editor.visit(KINDS["Exp"]):
            editor.replace(exp, exp.operator, [editor.outputs[0]])

    with pytest.raises(AssertionError, match="read_the_future broke the graph: Exp.* has not been written"):
        editor_of(CHAIN, shaped=shaped).run(read_the_future)


def test_the_graph_is_dumped_after_each_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(tmp_path))
    nodes = [node("Identity", "x", "q"), node("MatMul", "q q", "s"), node("Softmax", "s", "p"), node("MatMul", "p q")]
    run(nodes, {"x": random(2, 5, 5)})

    def dumped(pattern):
        (file,) = tmp_path.glob(pattern)
        return file.read_text()

    assert "= Identity" in dumped("graph-0-given.txt")
    assert "= Identity" not in dumped("graph-*-remove_identities.txt")
    assert "float32[2, 5, 5] = SoftMax" in dumped("shaped-*-compose_views.txt")
    assert "float32[2, 5, 5] = Attention" in dumped("shaped-*-join_attention.txt")
    assert "= SoftMax" not in dumped("shaped-*-join_attention.txt")
