"""`tilewright exec`: run a Python program with Tilewright in the place of onnxruntime."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.errors import InvalidArgumentError

# Whatever follows the program's name is the program's, even --help.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_REDIRECT = Path(tw.__file__).parent / "onnxruntime" / "redirect"


def execute(
    words: Annotated[list[str], typer.Argument(metavar="PROGRAM [ARGS]...", help="A script, and its arguments.")],
    is_module: Annotated[bool, typer.Option("-m", help="PROGRAM is a module, as for python -m.")] = False,
) -> None:
    """Run a Python program on Tilewright, wherever it imports onnxruntime."""
    if not is_module and words[0] != "-" and not os.path.exists(words[0]):
        raise InvalidArgumentError(f"{words[0]}: there is no such file. To run a module, put -m before its name.")
    # Python itself runs the program, so argv, __main__, tracebacks, signals and the exit status are as without us.
    # The program's own child processes inherit the path.
    command = [sys.executable, "-m" if is_module else "--", *words]
    search_path = os.pathsep.join(filter(None, [str(_REDIRECT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path}
    if os.name == "nt":  # There, execve gives the prompt back before the program ends.
        raise typer.Exit(_run_as_child(command, environment))
    os.execve(sys.executable, command, environment)


def _run_as_child(command: list[str], environment: dict[str, str]) -> int:
    """Ctrl-C reaches every process of a Windows console. The program alone decides what it means."""
    signal.signal(signal.SIGINT, lambda number, frame: None)
    status = subprocess.call(command, env=environment)
    # Windows gives a status such as Ctrl-C's 0xC000013A without a sign, and Python can exit only with a signed one.
    return ctypes.c_int32(status).value
