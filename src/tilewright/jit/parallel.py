"""Shares the kernels that one plan needs between the planning thread and helper processes."""

import contextlib
import itertools
import queue
import threading
from concurrent.futures import Future

from tilewright.jit import helper
from tilewright.jit.image import Image
from tilewright.jit.kernel import Compilation

# LLVM takes about as long over this much IR as two helpers take to start. So a small model starts none.
BACKLOG_PER_HELPER = 150_000
# No kernel takes so long. A helper that does has been stopped, and its kernel is compiled here.
_PATIENCE_SECONDS = 60
_Request = tuple[Compilation, str, Future]


class CompileQueue:
    """Helpers take the largest kernels first. One that no helper has started is compiled by whoever needs it.

    Only the thread that made the queue calls its methods. A helper that fails costs time, and nothing more.
    """

    def __init__(self, most_helpers: int) -> None:
        self._most_helpers = most_helpers if helper.can_start() else 0
        self._pending: dict[Compilation, Future[Image | None]] = {}
        self._requests: queue.PriorityQueue[tuple[int, int, _Request | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._helpers: dict[helper.Helper, threading.Thread] = {}

    def add(self, kernel: Compilation) -> None:
        future = self._pending[kernel] = Future()
        self._requests.put((-len(kernel.text), next(self._arrivals), (kernel, kernel.text, future)))
        backlog = sum(len(other.text) for other in self._unstarted())
        if len(self._helpers) < min(self._most_helpers, backlog // BACKLOG_PER_HELPER, len(self._pending) - 1):
            self._start_helper()

    def complete(self, kernel: Compilation) -> None:
        """Give `kernel` its image. While a helper is at work on it, compile others."""
        if (future := self._pending.get(kernel)) is None:
            return
        while future.running() and (others := self._unstarted()):
            self._complete(others[0])
        self._complete(kernel)

    def complete_all(self) -> None:
        for kernel in list(self._pending):
            self.complete(kernel)

    def close(self) -> None:
        """End the helpers. A kernel that is still pending is compiled when it is first needed."""
        for process in self._helpers:
            process.kill()
            self._requests.put((0, next(self._arrivals), None))
        for process, thread in self._helpers.items():
            if thread.is_alive():
                thread.join()
            process.close()

    def _unstarted(self) -> list[Compilation]:
        return [kernel for kernel, future in self._pending.items() if not (future.running() or future.done())]

    def _complete(self, kernel: Compilation) -> None:
        future = self._pending.pop(kernel)
        image = None
        if not future.cancel():
            with contextlib.suppress(TimeoutError), kernel.compiling():
                image = future.result(_PATIENCE_SECONDS)
        kernel.compile(image)

    def _start_helper(self) -> None:
        try:
            process = helper.Helper()
            self._helpers[process] = threading.Thread(target=self._feed, args=[process], daemon=True)
            self._helpers[process].start()
        except (OSError, RuntimeError, MemoryError):
            self._most_helpers = 0

    def _feed(self, process: helper.Helper) -> None:
        """Runs on a thread of its own, and hands one helper its kernels."""
        # Whatever went wrong there is raised again, to the caller, if the kernel fails here too.
        with contextlib.suppress(Exception):
            process.wait_until_ready()
            while request := self._requests.get()[-1]:
                kernel, text, future = request
                if future.set_running_or_notify_cancel():
                    image = None
                    try:
                        image = process.image(text, kernel.instructions)
                    finally:
                        future.set_result(image)
