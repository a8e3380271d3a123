"""A way to call the command in this process, and small models to call it on."""

from typing import NamedTuple

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tilewright.cli import main
from tilewright.cli.measuring import comparison


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def work_in_a_new_folder_without_pauses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(comparison, "PAUSE_SECONDS", 0)


@pytest.fixture
def command(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def refusal(command):
    """The message of a call that must fail, and print nothing else."""

    def call(*arguments):
        status, stdout, stderr = command(*arguments)
        assert (status, stdout) == (1, "")
        assert stderr.startswith("Error: ")
        return stderr

    return call


@pytest.fixture
def write_model(tmp_path):
    def write(nodes, inputs, outputs, weights=None):
        graph = helper.make_graph(
            nodes,
            "test",
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return "model.onnx"

    return write


@pytest.fixture
def colour_model(write_model):
    """Scores red, green and blue as five times that channel's mean, for any batch and image size."""
    weight = np.zeros((3, 3, 3, 3), np.float32)
    weight[:, :, 1, 1] = 5 * np.eye(3)
    nodes = [
        helper.make_node("Conv", ["image", "weight"], ["scaled"], name="stem", pads=[1] * 4),
        helper.make_node("Relu", ["scaled"], ["active"]),
        helper.make_node("GlobalAveragePool", ["active"], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["scores"]),
    ]
    return write_model(nodes, {"image": ["batch", 3, "height", "width"]}, ["scores"], {"weight": weight})


@pytest.fixture
def pair_model(write_model):
    """Gives relu(left) + right, so the order of its inputs matters."""
    nodes = [helper.make_node("Relu", ["left"], ["active"]), helper.make_node("Add", ["active", "right"], ["sum"])]
    return write_model(nodes, {"left": [2, 3], "right": [2, 3]}, ["sum"])
