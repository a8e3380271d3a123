"""`tilewright exec`: run a Python program with Tilewright in the place of onnxruntime."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.options import Precision
from tilewright.errors import InvalidArgumentError
from tilewright.runtime.precision import checked_precision

# Whatever follows the program's name is the program's, even --help.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_REDIRECT = Path(tw.__file__).parent / "onnxruntime" / "redirect"


def execute(
    words: Annotated[
        list[str], typer.Argument(metavar="PROGRAM [ARGS]...", help="A script or a command, and its arguments.")
    ],
    is_module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as for python -m.")] = False,
    precision: Precision = None,
) -> None:
    """Run a Python program on Tilewright, wherever it imports onnxruntime."""
    # The program takes this process's place, so argv, tracebacks, signals and the exit status are as without us.
    # Its own child processes inherit the path.
    if is_module or _is_python_program(words[0]):
        command = [sys.executable, "-m" if is_module else "--", *words]
    else:
        command = [_find_command(words[0]), *words[1:]]
    search_path = os.pathsep.join(filter(None, [str(_REDIRECT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    if precision is not None:
        environment["TILEWRIGHT_PRECISION"] = checked_precision(precision, name="--precision")
    if os.name == "nt":  # There, execve gives the prompt back before the program ends.
        raise typer.Exit(_run_as_child(command, environment))
    os.execve(command[0], command, environment)


def _is_python_program(name: str) -> bool:
    """Whether `python NAME` would make sense: it is standard input, a script, an archive or a package's folder."""
    path = Path(name)
    if name == "-" or (path / "__main__.py").is_file():
        return True
    if not path.is_file():
        return path.exists() and not path.is_dir()  # A pipe, which only Python may read.
    if path.suffix in (".py", ".pyc") or not os.access(path, os.X_OK) or zipfile.is_zipfile(path):
        return True
    if os.name == "nt" and path.suffix.lower() in (".bat", ".cmd"):
        return False
    with path.open("rb") as file:
        first_line = file.readline(256)
    return b"python" in first_line if first_line.startswith(b"#!") else b"\0" not in first_line


def _find_command(name: str) -> str:
    """Commands beside this Python are found too, for an environment that has not been activated."""
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if found is None:
        raise InvalidArgumentError(
            f"{name}: there is no such file. Nor is it a command on PATH. To run a module, put -m before its name."
        )
    return found


def _run_as_child(command: list[str], environment: dict[str, str]) -> int:
    """Ctrl-C reaches every process of a Windows console. The program alone decides what it means."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    status = subprocess.call(command, env=environment)
    # Windows gives a status such as Ctrl-C's 0xC000013A without a sign, and Python can exit only with a signed one.
    return ctypes.c_int32(status).value
