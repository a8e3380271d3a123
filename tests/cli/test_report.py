"""The page of `tilewright explain --html`, and what steps record for it."""

import itertools
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.graph.building import f32, graph_of
from tests.models import build, load, node
from tilewright.cli.report import flow
from tilewright.cli.report.page import render
from tilewright.cli.report.profile import Profile
from tilewright.graph import Op
from tilewright.profiling import Explanation
from tilewright.runtime.step import Step

X = np.ones((1, 8, 6, 6), np.float32)
WEIGHTS = {name: np.full((8, 8, 1, 1), number, np.float32) for number, name in enumerate("uvw", 1)}


class Element(NamedTuple):
    tag: str
    attributes: dict
    inside: list


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts, self._open = [], [], []
        self.feed(text)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.elements.append(Element(tag, dict(attributes), [x.attributes.get("class") for x in self._open]))
        self._open += self.elements[-1:] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, text):
        self.texts.append(text)

    def find(self, tag, inside):
        return [x.attributes for x in self.elements if x.tag == tag and inside in x.inside]


def html_of(*steps):
    return render(Profile.of(Explanation(steps, 100e9, "avx2", 1), 10e9), "model", "inputs")


def steps_of(nodes, constants=WEIGHTS):
    return load(nodes, {"x": X}, constants)._runner.traced([X], {})[1]


def edges_of(nodes):
    steps = steps_of(nodes)
    return {step.name: [steps[x].name for x in each] for step, each in zip(steps, flow.sources(steps)) if step.name}


def test_the_page_has_every_step_and_needs_nothing_else(command, colour_model):
    status, stdout, stderr = command("explain", colour_model, "--shape", "1,3,16,16", "--html", "report.html")
    assert (status, stderr) == (0, "") and "Conv+Relu" in stdout
    page = Page(Path("report.html").read_text("utf-8"))
    assert {"Time by step", "Roofline", "Graph", "Conv", "Relu", "stem"} <= set(page.texts)
    rows = {"#" + row["id"] for row in page.find("tr", "graph")[1:]}
    assert len(rows) == len(page.find("rect", "chart")) == len(page.find("circle", "flow")) > 1
    assert {x.attributes["href"] for x in page.elements if "href" in x.attributes} == rows
    assert not any(x.tag == "script" or "src" in x.attributes for x in page.elements)
    assert not any("url(" in text or "@import" in text for text in page.texts)


def test_names_stay_text(command):
    name = '</title></td>"><script>alert(1)</script>&amp;'
    file = "&lt;b.onnx" if sys.platform == "win32" else "<b>.onnx"  # Windows allows no < in a name.
    Path(file).write_bytes(build([node("Relu", "x", name=name + "\x1b")], {"x": X}).SerializeToString())
    assert command("explain", file, "--shape", "1,8,6,6", "--html", "report.html").status == 0
    page = Page(Path("report.html").read_text("utf-8"))
    assert {name + "\\x1b", file} <= set(page.texts)
    assert not {"script", "b"} & {x.tag for x in page.elements}


def test_a_graph_file_is_joined_across_its_partitions(command):
    x, a, b, y = (f32(id, [4, 4]) for id in range(4))
    graph = graph_of(Op(0, "MatMul", [x, x], [a]), Op(1, "MatMul", [a, x], [b]), Op(2, "MatMul", [a, b], [y]))
    graph.to_json("graph.json")
    assert command("explain", "graph.json", "--html", "report.html").status == 0
    assert len(Page(Path("report.html").read_text("utf-8")).find("path", "flow")) == 3


def test_a_page_that_cannot_be_written_is_an_error(command, pair_model):
    status, _, stderr = command("explain", pair_model, "--html", "nowhere/report.html")
    assert status == 1 and f"{Path('nowhere/report.html')}: cannot write" in stderr


def test_a_fused_residual_is_an_edge():
    nodes = [node("Conv", "x u", "a", name="first"), node("Conv", "a v", "b", name="second")]
    nodes += [node("MaxPool", "b", "c", name="pool", kernel_shape=[3, 3], pads=[1] * 4)]
    nodes += [node("Conv", "c w", "d", name="third"), node("Add", "d a")]
    assert edges_of(nodes) == {"first": [], "second": ["first"], "pool": ["second"], "third": ["first", "pool"]}


def test_edges_pass_through_views():
    nodes = [node("Conv", "x u", "a", name="left"), node("Conv", "x v", "b", name="right")]
    nodes += [node("Concat", "a b", "c", axis=1), node("Transpose", "c", "d", perm=[0, 1, 3, 2])]
    nodes += [node("GlobalMaxPool", "d", name="pool")]
    assert edges_of(nodes) == {"left": [], "right": [], "pool": ["left", "right"]}


def test_edges_pass_through_a_step_whose_shape_depends_on_the_data():
    nodes = [node("Relu", "x", "a", name="before"), node("NonZero", "a", "b", name="cut")]
    assert edges_of([*nodes, node("Neg", "b", name="after")]) == {"before": [], "cut": ["before"], "after": ["cut"]}


def test_a_broadcast_operand_is_moved_once():
    shift = np.arange(8, dtype=np.float32).reshape(8, 1, 1)
    (step,) = steps_of([node("Add", "x shift")], {"shift": shift})
    assert step.bytes_moved == 2 * X.nbytes + shift.nbytes


def test_no_line_runs_through_another_step():
    random = np.random.default_rng(0)
    edges = [sorted(set(random.integers(max(0, n - 12), n, 2).tolist())) if n else [] for n in range(600)]
    lanes = flow.lanes(edges)
    for reader, each in enumerate(edges):
        assert all(lanes[source] not in lanes[source + 1 : reader] for source in each)
    assert max(lanes) <= 12 and flow.lanes([[], [0], [1], [2]]) == [0] * 4


def test_a_step_at_a_limit_lies_on_the_roof():
    at_ridge = Step(("A",), flops=10**9, bytes_moved=10**8, seconds=0.01)
    slower = Step(("B",), flops=10**9, bytes_moved=10**7, seconds=0.02)
    page = Page(html_of(at_ridge, slower))
    corner = [float(x) for x in page.find("path", "chart")[0]["d"].split("L")[1].split("H")[0].split()]
    below, on = ([float(dot["cx"]), float(dot["cy"])] for dot in page.find("circle", "chart"))
    assert on == pytest.approx(corner, abs=0.1)
    assert below[0] > on[0] and below[1] > on[1]


@pytest.mark.parametrize("steps", [[], [Step(("A",), flops=8)], [Step(("A",), seconds=1.0, is_host=True)]])
def test_a_run_with_nothing_to_plot_has_a_page(steps):
    page = Page(html_of(*steps))
    assert len(page.find("circle", "flow")) == len(steps) and not page.find("circle", "chart")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_each_dot_is_level_with_its_row(tmp_path):
    ops = itertools.cycle([("Convolution", "ReLU") * 20, ("Add",)])
    steps = [Step(next(ops), "direct", name="長い/" * n, reads=(n - 1,), writes=(n,), seconds=1e-3) for n in range(600)]
    measure = """<script>
        const middle = x => (x.getBoundingClientRect().top + x.getBoundingClientRect().bottom) / 2;
        const rows = document.querySelectorAll("tr[id]"), dots = [...document.querySelectorAll(".flow circle")];
        document.body.textContent = "level " + dots.filter((x, n) => Math.abs(middle(x) - middle(rows[n])) < 1).length;
    </script>"""
    Path("report.html").write_text(html_of(*steps).replace("Content-Security-Policy", "") + measure, "utf-8")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update".split()
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = ["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom", (tmp_path / "report.html").as_uri()]
    assert "level 600" in subprocess.run(arguments, capture_output=True, text=True, timeout=120).stdout
