"""A graph as JSON, as text and for Graphviz."""

import json
import math

import pytest

import tilewright as tw
from tests.graph.building import f32, graph_of
from tilewright.graph import Graph, Op

UNKNOWN = -(2**63)


@pytest.fixture
def graph():
    sums = f32(2, layout_type="any")
    return graph_of(
        Op(0, "Convolution", [f32(0, [None, 8, 8, 3]), f32(1, [1, 1, 3, 4], property="constant")], [sums], groups=1),
        Op(1, "Clamp", [sums], [f32(3, [None])], name='inf "a"\\N\x1b[2J&lt;', min=0, max=math.inf),
        Op(2, "Wildcard", [f32(3, [None])], [f32(4, [2, 3], strides=[None, 2])], flag=True, scales=[0.5], mode="nan"),
        Op(3, "End", [sums], []),
    )


@pytest.fixture
def edited(graph, tmp_path):
    def load(edit):
        document = json.loads(graph.to_json())
        edit(document)
        (tmp_path / "graph.json").write_text(json.dumps(document))
        return Graph.from_json(tmp_path / "graph.json")

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_graph_survives_being_written_and_read(graph, tmp_path, encoding):
    text = graph.to_json()
    assert json.loads(text, parse_constant=pytest.fail)["graph"][1]["attrs"]["min"] == {"type": "f32", "value": 0}
    (tmp_path / "graph.json").write_text(text.replace("1e999", "inf"), encoding)
    assert [vars(op) for op in Graph.from_json(tmp_path / "graph.json").ops] == [vars(op) for op in graph.ops]


def test_a_graphs_text_is_not_taken_for_a_path(graph):
    with pytest.raises(tw.InvalidArgumentError, match="named by a path, but this is its text"):
        Graph.from_json(graph.to_json())


def test_onednns_ways_of_leaving_things_open_are_understood(edited):
    def edit(document):
        x, weights = document["graph"][0]["inputs"]
        x.update(shape=[UNKNOWN], stride=[UNKNOWN])
        weights.update(stride=[UNKNOWN])
        document["graph"][2]["outputs"][0].update(layout_type="opaque")
        document["output_ports"].append(3)

    ops = edited(edit).ops
    assert ops[0].inputs == (f32(0), f32(1, [1, 1, 3, 4], strides=[None] * 4, property="constant"))
    assert ops[2].outputs == (f32(4, [2, 3], layout_type="any"),)
    assert [op.inputs[0].id for op in ops if op.kind == "End"] == [2, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d.pop("version"), "'version' is missing"),
        (lambda d: d.update(version="4.0.0"), "version 4.0.0"),
        (lambda d: d.update(graph={}), "must be a list"),
        (lambda d: d.update(output_ports=[77]), "holds 77"),
        (lambda d: d["graph"].append(3), r"graph\[4\]: an object"),
        (lambda d: d["graph"][0]["inputs"][0].update(dtype="f7"), "data_type is 'f7'"),
        (lambda d: d["graph"][0]["inputs"][0].update(shape=["1"]), "dims is"),
        (lambda d: d["graph"][0]["attrs"]["groups"].update(value=1.5), "'groups': its value holds 1.5"),
        (lambda d: d["graph"][0]["attrs"].update(id={"type": "s64", "value": 1}), "no attribute 'id'"),
        (lambda d: d["graph"][3].update(inputs=[]), "one input"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(edited, edit, message):
    with pytest.raises(tw.Error, match="graph.json: .*" + message):
        edited(edit)


@pytest.mark.parametrize("data", [b"", b"{", b"\xff\xfe\xff", b"[" * 100_000, b'{"graph": [], "graph": []}'], ids=len)
def test_what_is_not_json_is_refused(tmp_path, data):
    (tmp_path / "graph.json").write_bytes(data)
    with pytest.raises(tw.InvalidArgumentError, match="not valid JSON"):
        Graph.from_json(tmp_path / "graph.json")


def test_a_graph_prints_one_op_a_line(graph):
    lines = str(graph).splitlines()
    assert lines[:3] == [
        "input %0: f32[?, 8, 8, 3]",
        "input %1: f32[1, 1, 3, 4] constant",
        "%2: f32[...] any = Convolution(%0, %1, groups=1)  # op 0",
    ]
    assert len(lines) == 6 and all(line.isprintable() for line in lines)


def test_graphviz_gets_a_box_for_each_partition_and_names_as_text(graph):
    dot = graph.to_dot()
    assert 'label="partition 0"; style=solid; op0; op1;' in dot
    assert 'label="partition 1 (not supported)"; style=dashed; op2;' in dot
    assert r'[label="Clamp\ninf \"a\"\\N\\x1b[2J&amp;lt;"]' in dot
    assert graph.to_dot(policy="debug").count("subgraph cluster_") == 3
