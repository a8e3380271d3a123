"""The work of the passes, counted in lines of Python that run, grows no faster than the graph."""

import sys

import numpy as np
import pytest

from tests.models import build, node
from tests.reference import random
from tilewright.compiler.editor import MOST_OPS
from tilewright.compiler.fusion import Fusion
from tilewright.compiler.inference import Inference
from tilewright.compiler.passes import optimise
from tilewright.compiler.shaped_passes import specialise
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.ops.operator import Spec

X = random(1, 4, 4, 4)
CONSTANTS = {
    "scale": np.float32(0.1),
    "zero": np.uint8(128),
    "bias": random(4),
    "dense": np.linalg.qr(random(4, 4))[0].reshape(4, 4, 1, 1),
    "one_zero_filter": random(4, 4, 1, 1) * np.float32([0, 1, 1, 1]).reshape(4, 1, 1, 1),
    "columns": np.arange(4).reshape(4, 1),
    "zeros": np.zeros((4, 1), np.int64),
    "four": np.int64([4]),
    "grid": np.int64([4, 1]),
}
# Each block reads `in` and writes `out`. Its own tensors start with "_".
BLOCKS = {
    "transpose and add": [("Transpose", "in", "_t", {"perm": [0, 1, 3, 2]}), ("Add", "_t bias", "out", {})],
    "transpose between sums": [
        ("Add", "in in", "_a", {}),
        ("Transpose", "_a", "_t", {"perm": [0, 1, 3, 2]}),
        ("Add", "_t x0", "out", {}),
    ],
    "quantisers around tanh": [
        ("QuantizeLinear", "in scale zero", "_q", {}),
        ("DequantizeLinear", "_q scale zero", "_d", {}),
        ("Tanh", "_d", "out", {}),
    ],
    "residual layers with a zero filter": [("Conv", "in one_zero_filter", "_c", {}), ("Add", "_c in", "out", {})],
    "pointwise layers": [("Conv", "in dense", "out", {})],
    "branches of one input": [("Conv", "x dense", "_c", {}), ("Add", "_c in", "out", {})],
    "attention": [("MatMul", "in in", "_s", {}), ("Softmax", "_s", "_p", {}), ("MatMul", "_p x0", "out", {})],
    "assignments to a row": [
        ("ArgMax", "in", "_a", {}),
        ("ReduceMax", "_a", "_m", {"keepdims": 0}),
        ("Expand", "_m four", "_e", {}),
        ("Reshape", "_e grid", "_p", {}),
        ("Concat", "zeros _p zeros columns", "_i", {"axis": -1}),
        ("ScatterND", "in _i bias", "out", {}),
    ],
}


def repeated(block, repeats):
    nodes = [node("Conv", "x dense", "x0")]
    for number in range(repeats):
        names = {"in": f"x{number}", "out": f"x{number + 1}"}
        for kind, *tensors, attributes in block:
            inputs, outputs = (
                " ".join(f"{x}{number}" if x.startswith("_") else names.get(x, x) for x in side.split())
                for side in tensors
            )
            nodes.append(node(kind, inputs, outputs, **attributes))
    return import_model(build(nodes, {"x": X}, CONSTANTS, f"x{repeats}"), Storage(None)).program


def groups_of(program):
    program = optimise(program)
    specs = Inference(program).specs({program.inputs[0]: Spec(X.dtype, X.shape)})
    shaped = specialise(program, specs, {}, exact=False)
    return Fusion(shaped.program).groups(shaped.specs)


def lines_run(function, *arguments):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        function(*arguments)
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize("block", BLOCKS)
def test_each_further_block_takes_the_same_work(block):
    groups_of(repeated(BLOCKS[block], 3))  # Fills the caches.
    short, middle, long = (lines_run(groups_of, repeated(BLOCKS[block], repeats)) for repeats in (70, 140, 210))
    assert long - middle < 1.01 * (middle - short)


@pytest.mark.parametrize("block", ["quantisers around tanh", "pointwise layers", "branches of one input"])
def test_a_merged_chain_does_not_carry_all_its_ops_along(block):
    groups = groups_of(repeated(BLOCKS[block], 2 * MOST_OPS))
    assert max(len(each.ops) for group in groups for each in group.nodes) == MOST_OPS
