"""A process that compiles kernels for this one. llvmlite has one lock for all of LLVM, so a thread could not.

It is a new interpreter that imports only the compiler, so it never runs the program's main module, and a daemonic
process may start one. It reads pickled requests from its standard input, and ends when that is closed.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

from tilewright.jit.instruction_sets import InstructionSet
from tilewright.support import forking, internals

# The package's `__init__` is not run: it imports NumPy, which would double the time that a helper takes to start.
_PROGRAM = """
import importlib.util, sys
sys.path[:] = sys.argv[1:]
sys.modules["tilewright.jit"] = importlib.util.module_from_spec(importlib.util.find_spec("tilewright.jit"))
from tilewright.jit.helper import serve
serve()
"""
# A message should take one call to the system. After each, its thread may wait 5 ms for the planning thread's GIL.
_BUFFER_BYTES = 1 << 20


def can_start() -> bool:
    """In a frozen program, or under a server that embeds Python, `sys.executable` would start that program again."""
    is_frozen = hasattr(sys, "frozen") or "__compiled__" in globals()
    return not is_frozen and Path(sys.executable or "").name.lower().startswith("python")


class Helper:
    """Any fault in it raises `OSError`, `EOFError` or an error of pickle."""

    def __init__(self) -> None:
        # A relative folder, such as "", may hold other files now than when this process imported its modules.
        folders = [folder for folder in sys.path if isinstance(folder, str) and os.path.isabs(folder)]
        package_parent = str(Path(__file__).parents[2])
        folders = folders if package_parent in folders else [*folders, package_parent]
        # A fork in the midst of this would inherit a pipe, whose closing Popen waits for.
        with forking.lock:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-B", "-c", _PROGRAM, *folders],
                bufsize=_BUFFER_BYTES,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # Windows cannot delete a folder that an idle helper works in.
                cwd=package_parent if os.path.isdir(package_parent) else None,
                # Ctrl-C is for the parent, and Windows must open no console.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests = self._process.stdin
        self._replies = self._process.stdout

    def wait_until_ready(self) -> None:
        if pickle.load(self._replies) != _identity():
            raise OSError("the helper has found another Tilewright or LLVM")

    def object_code(self, text: str, instructions: InstructionSet) -> bytes:
        pickle.dump((text, instructions), self._requests)
        self._requests.flush()
        return bytes(pickle.load(self._replies))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()


def serve() -> None:
    """The helper's main loop: reply to each request with its code."""
    codegen = forking.imported("tilewright.jit.codegen")
    reply: object = _identity()
    while True:
        sys.stdout.buffer.write(pickle.dumps(reply))
        sys.stdout.buffer.flush()
        reply = codegen.object_code(*pickle.load(sys.stdin.buffer))


def _identity() -> tuple[str, str]:
    return os.path.realpath(__file__), internals.llvmlite_release()
