"""`tilewright explain`, as a user calls it."""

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
    assert any(len(step.ops) > 1 for step in steps)
    for step in steps:
        assert any(all(word in line for word in (step.algorithm, *step.ops)) for line in stdout.splitlines())


def test_an_open_image_size_asks_for_a_shape(refusal, colour_model):
    assert "--shape" in refusal("explain", colour_model)
