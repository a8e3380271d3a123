"""`explain` and `bench` on a graph in oneDNN's format."""

import json

import pytest

from tests.graph.building import f32, graph_of
from tilewright.graph import Op


@pytest.fixture
def graph_file():
    x, weights, sums = f32(0, [1, 8, 8, 4]), f32(1, [1, 1, 4, 4], property="constant"), f32(2, [1, 8, 8, 4])
    graph_of(
        Op(0, "Convolution", [x, weights], [sums]),
        Op(1, "ReLU", [sums], [f32(3, [1, 8, 8, 4])]),
        Op(2, "Wildcard", [f32(3, [1, 8, 8, 4])], [f32(4, [5])], name="mine"),
        Op(3, "Tanh", [f32(4, [5])], [f32(5)]),
    ).to_json("graph.json")
    return "graph.json"


@pytest.mark.parametrize(("arguments", "shape"), [([], "1x8x8x4"), (["--shape", "0=2,6,6,4"], "2x6x6x4")])
def test_explain_shows_the_supported_partitions_and_names_the_rest(command, graph_file, arguments, shape):
    status, stdout, stderr = command("explain", graph_file, *arguments)
    assert status == 0 and stderr.startswith("Left out: Wildcard 'mine'")
    assert all(word in stdout for word in ("Conv+Relu", "Tanh", shape))


def test_bench_times_tilewright_alone(command, graph_file):
    status, stdout, _ = command("bench", graph_file, "--seconds", 0, "--json")
    record = json.loads(stdout)
    assert status == 0 and [engine["name"] for engine in record["engines"]] == ["Tilewright"]
    assert record["inputs"] == {"0": [1, 8, 8, 4], "1": [1, 1, 4, 4], "4": [5]}


def test_a_graph_with_nothing_to_run_is_refused(refusal):
    graph_of(Op(0, "InterpolateBackward", [f32(0), f32(1)], [f32(2)])).to_json("graph.json")
    assert "no op that Tilewright can run. InterpolateBackward" in refusal("explain", "graph.json")
