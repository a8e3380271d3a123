"""On a terminal, a command says what it is busy with, and leaves no trace of that."""

import io
import sys

import numpy as np
import pytest

from tests.models import build, node
from tilewright.cli import main


class Terminal(io.StringIO):
    def isatty(self):
        return True


def errors_of_explain(stream, slope, tmp_path, monkeypatch):
    """No cache holds the kernel for this `slope`."""
    model = build([node("LeakyRelu", "x", alpha=slope)], {"x": np.ones(1, np.float32)})
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setattr(sys, "stderr", stream)
    with pytest.raises(SystemExit) as stop:
        main(["explain", str(tmp_path / "m.onnx")])
    assert not stop.value.code
    return stream.getvalue()


def test_a_terminal_sees_each_slow_stage_on_a_line_that_ends_blank(tmp_path, monkeypatch):
    text = errors_of_explain(Terminal(), 0.1721, tmp_path, monkeypatch)
    assert all(stage in text for stage in ("loading the model", "compiling elementwise", "timing each step"))
    line = ""
    for overwriting in text.split("\r"):
        line = overwriting + line[len(overwriting) :]
    assert "\n" not in text and not line.strip()


def test_a_pipe_sees_nothing(tmp_path, monkeypatch):
    assert errors_of_explain(io.StringIO(), 0.1722, tmp_path, monkeypatch) == ""
