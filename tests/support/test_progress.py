"""A terminal is shown what is being done, and keeps no trace of that."""

import io
import re
import sys

import numpy as np
import pytest

from tests.models import build, node
from tilewright.cli import main
from tilewright.support import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def terminal_type(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")


def left_on_screen(text):
    """The lines that remain once a terminal has obeyed the codes for "up" and "erase the line"."""
    lines = [""]
    row = 0
    for piece in re.split(r"(\n|\r|\x1b\[[?0-9;]*[A-Za-z])", text):
        if piece == "\n":
            row += 1
            lines.append("")
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif piece.isprintable():
            lines[row] += piece
            assert len(lines[row]) <= 100
    return [line for line in lines if line]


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
    assert left_on_screen(text) == []


def test_a_pipe_sees_nothing(tmp_path, monkeypatch):
    assert errors_of_explain(io.StringIO(), 0.1722, tmp_path, monkeypatch) == ""


def test_bars_and_activities_nest_and_only_a_warning_stays(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.showing_activities(), progress.bar("files", total=3, done=1) as advance:
        with progress.activity("writing [red]\x1b[2J" + 200 * "x"), progress.bar("timing", total=1) as advance_inner:
            print("Failed: [b].png", file=sys.stderr)
            advance_inner()
        advance()
        advance()
    assert all(part in terminal.getvalue() for part in ("1/3", "3/3", "1/1", "writing [red]\\x1b[2J"))
    assert left_on_screen(terminal.getvalue()) == ["Failed: [b].png"]


def test_outside_a_command_activities_are_not_shown(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.activity("planning"):
        assert terminal.getvalue() == ""
