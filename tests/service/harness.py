"""A small network with every common kind of layer, and a way to run a script in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parents[2]
DEADLINE = 120
"""Seconds. Only a hang takes so long."""
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or POSIX files")
windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def network(seed=0, width=32):
    """Winograd, depthwise and pointwise layers on images of any size."""
    random = np.random.default_rng(seed)
    shapes = {"a": (width, width, 3, 3), "b": (width, 1, 3, 3), "c": (width, width, 1, 1)}
    weights = {name: random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])) for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["x", "a"], ["first"], pads=[1] * 4),
        helper.make_node("Relu", ["first"], ["active"]),
        helper.make_node("Conv", ["active", "b"], ["second"], pads=[1] * 4, group=width),
        helper.make_node("Conv", ["second", "c"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width, "h", "w"]) for name in "xy")
    constants = [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "network", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def image(size=24, width=32):
    return np.random.default_rng(size).standard_normal((1, width, size, size), np.float32)


_PRELUDE = """
import os, sys
import numpy as np
import tilewright as tw

def image(size=24, width=32):
    return np.random.default_rng(size).standard_normal((1, width, size, size), np.float32)

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""


def start(script, *arguments, **environment):
    """The script has `os`, `sys`, `np`, `tw`, `image` and `resident`. It is spared the import of onnx."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    chosen = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    return subprocess.Popen(command, cwd=ROOT, env=chosen, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    """The lines that it printed. It must end well, and say nothing on standard error."""
    try:
        output, errors = process.communicate(timeout=DEADLINE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return output.splitlines()


def lines_of(script, *arguments, **environment):
    return finish(start(script, *arguments, **environment))
