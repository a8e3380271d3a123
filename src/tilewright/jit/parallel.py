"""Shares the modules that a plan needs between the planning thread and helper processes."""

import atexit
import itertools
import queue
import signal
import sys
import threading
from concurrent.futures import Future
from functools import cache

from tilewright.jit import helper
from tilewright.jit.modules import Module
from tilewright.support import forking

# LLVM takes about as long over this much IR as a helper takes to start. So a small plan starts none.
BACKLOG_PER_HELPER = 60_000
# A load and its first run make several plans in a row, which should not each wait for a helper to start.
IDLE_SECONDS = 0.5
# No module takes so long. A helper that does has been stopped, and its module is compiled here.
_PATIENCE_SECONDS = 60
# A helper's thread ends at once, unless the garbage collector runs a finalizer there that waits for `forking.lock`.
_ENDING_SECONDS = 1
_Request = tuple[Module, str, Future]


class _Crew:
    """The helpers of this process. They take the largest modules first, and each ends once it has been idle a while."""

    def __init__(self) -> None:
        self.helpers: dict[helper.Helper, threading.Thread] = {}
        self.has_failed = False
        """Whether a helper could not start, or died. No more are then started, since they would fare no better."""
        self._requests: queue.PriorityQueue[tuple[int, int, _Request | None]] = queue.PriorityQueue()
        self._arrivals = itertools.count()

    def offer(self, module: Module, future: Future) -> None:
        self._requests.put((-len(module.text), next(self._arrivals), (module, module.text, future)))

    def start_helper(self) -> None:
        try:
            # A fork must find the helper in the crew that it ends, and may just have ended this one.
            with forking.lock:
                if self is not _crew():
                    return
                process = helper.Helper()
                thread = threading.Thread(target=self._feed, args=[process], daemon=True)
                self.helpers[process] = thread
            try:
                thread.start()
            except BaseException:
                self._dismiss(process)
                raise
        except (OSError, RuntimeError, MemoryError):
            self.has_failed = True

    def end(self) -> None:
        helpers = self.helpers.copy()
        for process in helpers:
            process.kill()
            self._requests.put((0, next(self._arrivals), None))
        for process, thread in helpers.items():
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(_ENDING_SECONDS)
            self._dismiss(process)

    def _feed(self, process: helper.Helper) -> None:
        """Runs on a thread of its own, and hands one helper its modules."""
        if sys.platform != "win32":
            # A write to a helper that has died would kill a program that has restored this signal's default.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            process.wait_until_ready()
            while request := self._requests.get(timeout=IDLE_SECONDS)[-1]:
                module, text, future = request
                if future.set_running_or_notify_cancel():
                    object_code = None
                    try:
                        object_code = process.object_code(text, module.instructions)
                    finally:
                        future.set_result(object_code)
        except queue.Empty:
            pass
        except Exception:
            # Whatever went wrong there is raised again, to the caller, if the module fails here too.
            self.has_failed = True
        self._dismiss(process)

    def _dismiss(self, process: helper.Helper) -> None:
        process.close()
        self.helpers.pop(process, None)


_crew = cache(_Crew)


def end_helpers() -> None:
    """End every helper now. A module that one was working on is compiled by whoever needs it."""
    crew = _crew()
    _crew.cache_clear()
    crew.end()


atexit.register(end_helpers)
# A child would keep the helpers' pipes open, and lack the threads that feed them.
forking.call_before_forks(end_helpers)


class CompileQueue:
    """The modules of one plan. One that no helper has started is compiled by whoever needs it.

    Only the thread that made the queue calls its methods. A helper that fails costs time, and nothing more.
    """

    def __init__(self, most_helpers: int) -> None:
        self._most_helpers = most_helpers if helper.can_start() else 0
        self._pending: dict[Module, Future[bytes | None]] = {}
        self._unoffered: list[Module] = []

    def add(self, module: Module) -> None:
        if module.object_code or module in self._pending or not self._most_helpers:
            return
        self._pending[module] = Future()
        self._unoffered.append(module)
        crew = _crew()
        backlog = sum(len(other.text) for other in self._unstarted())
        wanted = min(self._most_helpers, backlog // BACKLOG_PER_HELPER, len(self._pending) - 1)
        if len(crew.helpers) < wanted and not crew.has_failed:
            crew.start_helper()
        # Requests that nobody takes would pile up for as long as the process lives.
        if crew.helpers:
            for each in self._unoffered:
                if each in self._pending:
                    crew.offer(each, self._pending[each])
            self._unoffered.clear()

    def complete(self, module: Module) -> None:
        """Give `module` its object code. While a helper is at work on it, compile others."""
        if (future := self._pending.get(module)) is None:
            return
        while future.running() and (others := self._unstarted()):
            self._complete(others[0])
        self._complete(module)

    def close(self) -> None:
        """If the plan was given up, end the helpers. A module that is pending is compiled when it is first needed."""
        if self._pending:
            end_helpers()

    def _unstarted(self) -> list[Module]:
        return [module for module, future in self._pending.items() if not (future.running() or future.done())]

    def _complete(self, module: Module) -> None:
        future = self._pending[module]
        object_code = None
        if not future.cancel():
            try:
                with module.compiling():
                    object_code = future.result(_PATIENCE_SECONDS)
            except TimeoutError:
                end_helpers()
                self._most_helpers = 0
        del self._pending[module]
        module.compile(object_code)
