"""`tilewright explain`, as a user calls it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw


@pytest.mark.parametrize("arguments", [["--shape", "1,3,16,16"], ["x.npy"]])
def test_every_step_is_printed_with_its_ops_and_algorithm(command, colour_model, arguments):
    x = np.ones((1, 3, 16, 16), np.float32)
    np.save("x.npy", x)
    status, stdout, stderr = command("explain", colour_model, *arguments, "--threads", 1)
    assert (status, stderr) == (0, "")
    assert stdout.startswith("model.onnx: image float32[1, 3, 16, 16], threads: 1\n")
    steps = tw.load(colour_model).explain(x).steps
    assert any(step.onnx_types == ("Conv", "Relu") for step in steps)
    for step in steps:
        assert any(all(word in line for word in (step.algorithm, *step.onnx_types)) for line in stdout.splitlines())


def test_a_pipe_gets_80_columns(colour_model):
    path = Path(colour_model).rename("a long name " * 8 + ".onnx")
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
    words = [sys.executable, "-m", "tilewright", "explain", path, "--shape", "1,3,16,16"]
    assert 70 < max(map(len, subprocess.check_output(words, env=environment, text=True).splitlines())) <= 80


def test_an_open_image_size_asks_for_a_shape(refusal, colour_model):
    assert "--shape" in refusal("explain", colour_model)
