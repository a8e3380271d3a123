"""A pytest plugin for an emulated Python, which has the host's Python compile the kernels and run ONNX Runtime.

Emulated, LLVM takes 10 s for a kernel, and ONNX Runtime crashes on the host's /proc/cpuinfo. The host's side is this
same file, run as a program. Child processes of the tests still compile for themselves.
"""

import os
import pickle
import subprocess
import sys
from functools import partial

from tests import models
from tilewright.jit import codegen, engine

DELEGATED = {"object_code": codegen, "onnx_runtime": models}


def pytest_configure(config):
    command = [os.environ["HOST_PYTHON"], "-m", __name__]
    host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    config.add_cleanup(host.communicate)

    def call(name, *arguments):
        with engine.lock:
            pickle.dump((name, arguments), host.stdin)
            host.stdin.flush()
            answer = pickle.load(host.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    for name, module in DELEGATED.items():
        setattr(module, name, partial(call, name))


def serve():
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = getattr(DELEGATED[name], name)(*arguments)
        except Exception as error:
            answer = RuntimeError(f"On the host: {error!r}")
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
