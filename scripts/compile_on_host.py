"""A pytest plugin for an emulated Python: it has the host's Python compile the kernels, some thirty times as fast.

The host's side is this same file, run as a program. Child processes of the tests still compile for themselves.
"""

import os
import pickle
import subprocess
import sys

from tilewright.jit import engine


def pytest_configure(config):
    command = [os.environ["TILEWRIGHT_HOST_PYTHON"], "-m", __name__]
    host = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    config.add_cleanup(host.communicate)

    def object_code(text, target):
        with engine.lock:
            pickle.dump((text, target), host.stdin)
            host.stdin.flush()
            answer = pickle.load(host.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    engine.object_code = object_code


def serve():
    while sys.stdin.buffer.peek():
        text, target = pickle.load(sys.stdin.buffer)
        try:
            answer = engine.object_code(text, target)
        except Exception as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
