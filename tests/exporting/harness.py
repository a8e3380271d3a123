"""Exports small models through the command, and runs the tools that build C programs."""

import shutil
import subprocess
import sys

import pytest

from tests.releases.samples import run_command
from tests.service.harness import DEADLINE
from tilewright.jit import current_target


def needs(*tools):
    missing = [tool for tool in tools if shutil.which(tool) is None]
    return pytest.mark.skipif(sys.platform != "linux" or bool(missing), reason=f"needs Linux and {', '.join(tools)}")


def export(source, folder, *options, targets=None):
    """By default only for this CPU, because each further target compiles every kernel again."""
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(source.SerializeToString())
    names = [current_target().name] if targets is None else targets
    run_command("export", folder / "model.onnx", "-o", folder, *options, *(f"--target={name}" for name in names))


def shell(command, folder, status=0):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == status, done.stdout + done.stderr
    return done
