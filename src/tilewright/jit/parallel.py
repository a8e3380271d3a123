"""Shares the modules that one plan needs between the planning thread and helper processes."""

import contextlib
import itertools
import queue
import threading
from concurrent.futures import Future

from tilewright.jit import helper
from tilewright.jit.modules import Module

# LLVM takes about as long over this much IR as a helper takes to start. So a small plan starts none.
BACKLOG_PER_HELPER = 60_000
# No module takes so long. A helper that does has been stopped, and its module is compiled here.
_PATIENCE_SECONDS = 60
_Request = tuple[Module, str, Future]


class CompileQueue:
    """Helpers take the largest modules first. One that no helper has started is compiled by whoever needs it.

    Only the thread that made the queue calls its methods. A helper that fails costs time, and nothing more.
    """

    def __init__(self, most_helpers: int) -> None:
        self._most_helpers = most_helpers if helper.can_start() else 0
        self._pending: dict[Module, Future[bytes | None]] = {}
        self._requests: queue.PriorityQueue[tuple[int, int, _Request | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()
        self._helpers: dict[helper.Helper, threading.Thread] = {}

    def add(self, module: Module) -> None:
        if module.object_code or module in self._pending:
            return
        future = self._pending[module] = Future()
        self._requests.put((-len(module.text), next(self._arrivals), (module, module.text, future)))
        backlog = sum(len(other.text) for other in self._unstarted())
        if len(self._helpers) < min(self._most_helpers, backlog // BACKLOG_PER_HELPER, len(self._pending) - 1):
            self._start_helper()

    def complete(self, module: Module) -> None:
        """Give `module` its object code. While a helper is at work on it, compile others."""
        if (future := self._pending.get(module)) is None:
            return
        while future.running() and (others := self._unstarted()):
            self._complete(others[0])
        self._complete(module)

    def close(self) -> None:
        """End the helpers. A module that is still pending is compiled when it is first needed."""
        for process in self._helpers:
            process.kill()
            self._requests.put((0, next(self._arrivals), None))
        for process, thread in self._helpers.items():
            if thread.is_alive():
                thread.join()
            process.close()

    def _unstarted(self) -> list[Module]:
        return [module for module, future in self._pending.items() if not (future.running() or future.done())]

    def _complete(self, module: Module) -> None:
        future = self._pending.pop(module)
        object_code = None
        if not future.cancel():
            with contextlib.suppress(TimeoutError), module.compiling():
                object_code = future.result(_PATIENCE_SECONDS)
        module.compile(object_code)

    def _start_helper(self) -> None:
        try:
            process = helper.Helper()
            self._helpers[process] = threading.Thread(target=self._feed, args=[process], daemon=True)
            self._helpers[process].start()
        except (OSError, RuntimeError, MemoryError):
            self._most_helpers = 0

    def _feed(self, process: helper.Helper) -> None:
        """Runs on a thread of its own, and hands one helper its modules."""
        # Whatever went wrong there is raised again, to the caller, if the module fails here too.
        with contextlib.suppress(Exception):
            process.wait_until_ready()
            while request := self._requests.get()[-1]:
                module, text, future = request
                if future.set_running_or_notify_cancel():
                    object_code = None
                    try:
                        object_code = process.object_code(text, module.instructions)
                    finally:
                        future.set_result(object_code)
