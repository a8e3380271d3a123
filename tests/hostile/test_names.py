"""Names from a model stay text: in a terminal, in Graphviz and in file names. Generated code never has them."""

import re
import zipfile
from urllib.parse import unquote

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from tests.models import build
from tilewright.cli import main
from tilewright.cli.files.outputs import write_arrays
from tilewright.graph import Graph, LogicalTensor, Op
from tilewright.jit import codegen

NAME = '../../MARK\x1b]0;title\x07\x9b2J\r\n\0\u202e[bold red]:smile:[/x]<b>&lt;"];\\N{}%s'
X = np.ones((2, 3), np.float32)


def named_model(kind="Softsign"):
    model = build([helper.make_node(kind, [f"x{NAME}"], [NAME], name=NAME)], {f"x{NAME}": X}, outputs="y")
    model.graph.output[0].name = model.graph.name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = NAME
    return model.SerializeToString()


def is_text(text):
    return "MARK" in text and text.replace("\n", "").isprintable()


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(folder)
    np.save("x.npy", X)
    (folder / "model.onnx").write_bytes(named_model())


@pytest.mark.parametrize("words", ["run model.onnx x.npy", "run model.onnx wrong.npy"])
def test_the_command_prints_names_as_text(words, capsys):
    np.save("wrong.npy", X.ravel())
    with pytest.raises(SystemExit):
        main(words.split())
    text = "".join(capsys.readouterr())
    assert is_text(text) and "[bold red]:smile:[/x]" in text


def test_messages_and_descriptions_have_no_control_character():
    with pytest.raises(tw.UnsupportedError) as refusal:
        tw.load(named_model(NAME))
    model = tw.load("model.onnx")
    assert is_text(str(refusal.value)) and "\n" not in str(refusal.value)
    assert is_text(repr(model))
    assert all(line.isprintable() for line in str(model.explain(X)).split("\n"))


def test_names_reach_neither_generated_code_nor_the_names_of_dumps(tmp_path, monkeypatch):
    sources, assemble = [], codegen.assembly
    monkeypatch.setattr(codegen, "assembly", lambda text, target: sources.append(text) or assemble(text, target))
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(dump := tmp_path / "a" / "b" / "dump"))
    # No other test has this slope, so its kernel is traced here.
    op = helper.make_node("LeakyRelu", [NAME], ["y"], name=NAME, alpha=0.31415)
    tw.load(build([op], {NAME: X}).SerializeToString())(X)
    assert sources and not any("MARK" in text for text in sources)
    assert not any("MARK" in str(path) for path in tmp_path.rglob("*"))
    assert is_text((dump / "graph-0-given.txt").read_text("utf-8"))


def test_an_output_cannot_leave_the_folder_of_an_unpacked_archive(tmp_path):
    names = [NAME, "a\0one", "a\0two", "..\\up", "%2E%2E", ".."]
    write_arrays(path := tmp_path / "out.npz", {name: np.array(number) for number, name in enumerate(names)})
    with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
        assert all(x.isprintable() and ".." not in x and "\\" not in x for x in archive.namelist())
        assert {unquote(key): array.item() for key, array in arrays.items()} == dict(zip(names, range(6)))
    with pytest.raises(tw.UnsupportedError, match="too long"):
        write_arrays(path, {"n" * 70_000: X})


def test_graphviz_has_names_only_inside_quotes():
    graph = Graph()
    graph.add_op(Op(0, NAME, [LogicalTensor(0, "f32")], [LogicalTensor(1, "f32")], name=NAME))
    graph.finalize()
    dot = graph.to_dot()
    assert is_text(dot) and is_text(str(graph)) and "&amp;lt;" in dot
    assert not re.search("MARK|smile|%s", re.sub(r'"(?:[^"\\]|\\.)*"', "", dot))
