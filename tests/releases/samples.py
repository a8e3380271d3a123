"""The small objects that each release stores, and the command that records a release.

With the released code installed, `python -m tests.releases.samples NAME` writes the folder `tests/releases/NAME`.
"""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw
from tests.models import build, node
from tests.releases.surface import PACKAGES, describe_commands, describe_package
from tilewright import sparse
from tilewright.cli import main
from tilewright.graph import Graph, LogicalTensor, Op

# Small whole numbers, so that every algorithm on every CPU gives the same sums.
IMAGE = (np.arange(40, dtype=np.float32) % 7 - 3).reshape(1, 2, 4, 5)
WEIGHTS = (np.arange(54, dtype=np.float32) % 5 - 2).reshape(3, 2, 3, 3)
BIAS = np.float32([1, -2, 3])
MATRIX = np.float32([[0, 1.5, 0], [-2, 0, 4]])
SPARSE_FILES = ("coo.mtx", "coo.tns", "coo.npz", "csr.npz")
COMPRESSED_SPARSE_FILES = ("coo.mtx.gz", "coo.tns.bz2")


def logical_tensors():
    return [
        LogicalTensor(0, "f32", (1, 2, None, 5)),
        LogicalTensor(1, "s8", (2, 3), strides=(1, 2), property="constant"),
        LogicalTensor(2, "bf16", None, layout_type="any"),
        LogicalTensor(3, "f32", (2, 3), encoding="csr"),
    ]


def sparse_tensors():
    tensor = sparse.from_dense(MATRIX)
    return {"coo": tensor.to_coo(), "csr": tensor.to_csr()}


def run_command(*arguments):
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        assert not stop.code


def _write_model(folder):
    nodes = [node("Conv", "x w b", "sums", pads=[1, 1, 1, 1]), node("Relu", "sums")]
    path = folder / "model.onnx"
    path.write_bytes(build(nodes, {"x": IMAGE}, {"w": WEIGHTS, "b": BIAS}).SerializeToString())
    return path


def _write_graph(folder):
    image, weights = LogicalTensor(0, "f32", IMAGE.shape), LogicalTensor(1, "f32", WEIGHTS.shape, property="constant")
    sums, graph = LogicalTensor(2, "f32"), Graph()
    formats = {"data_format": "NCX", "weights_format": "OIX"}
    graph.add_op(Op(0, "Convolution", [image, weights], [sums], auto_pad="same_upper", **formats))
    graph.add_op(Op(1, "ReLU", [sums], [LogicalTensor(3, "f32")]))
    graph.finalize()
    graph.to_json(folder / "graph.json")


def _write_job(folder, model, prefix="", *flags):
    """The record names its input folder. That is replaced by a mark, which the test fills in."""
    with tempfile.TemporaryDirectory() as scratch:
        inputs, results = Path(scratch).resolve() / "in", Path(scratch) / "out"
        inputs.mkdir()
        np.save(inputs / "a.npy", IMAGE)
        run_command("run", model, inputs, "--output", results, *flags)
        record = (results / ".tilewright-job.json").read_text()
        (folder / f"{prefix}job.json").write_text(record.replace(json.dumps(str(inputs)), '"INPUTS"'))
        shutil.copy(results / "a.npy.npz", folder / f"{prefix}result.npz")


def _write_compiled(folder, model):
    """The file keeps options, and holds weights that were external data."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "model.onnx")
        onnx.save(onnx.load(model), source, save_as_external_data=True, location="weights", size_threshold=0)
        compiled = tw.load(source, threads=1, exact=True, outputs=["sums", "y"])
        compiled.save(folder / "model.tw", {"x": IMAGE.shape})


def record(folder):
    folder.mkdir()
    surface = {name: describe_package(name) for name in PACKAGES} | {"commands": describe_commands()}
    lines = [f"{json.dumps([group, *entry])}\n" for group, entries in surface.items() for entry in entries.items()]
    (folder / "surface.jsonl").write_text("".join(lines))
    model = _write_model(folder)
    pickled = {
        "model": tw.load(model, exact=True),
        "layer": tw.Conv(WEIGHTS, BIAS, padding=1, activation="relu", exact=True),
        "fast_model": tw.load(model, precision="fast"),
        "fast_layer": tw.Conv(WEIGHTS, BIAS, padding=1, activation="relu", precision="fast"),
        "sparse_tensors": sparse_tensors(),
        "logical_tensors": logical_tensors(),
    }
    for name, value in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    for name in (*SPARSE_FILES, *COMPRESSED_SPARSE_FILES):
        sparse.write(folder / name, sparse_tensors()[name[:3]])
    _write_graph(folder)
    _write_job(folder, model)
    _write_job(folder, model, "fast_", "--precision", "fast")
    _write_compiled(folder, model)


if __name__ == "__main__":
    record(Path(__file__).parent / sys.argv[1])
