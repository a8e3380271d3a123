"""Caps on memory and time, so that a limit that is missing fails its test and not the machine."""

import signal
import sys
from pathlib import Path

import pytest

SPARE_MEMORY, CPU_SECONDS = 3 << 30, 30


def _too_slow(*_):
    pytest.fail(f"It took over {CPU_SECONDS} s of CPU time.")


@pytest.fixture(autouse=True)
def capped(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    if sys.platform != "linux":
        # The caps need Linux. The limits that they guard are the same on every system.
        yield
        return
    import resource

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, _too_slow)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, handler)
    resource.setrlimit(resource.RLIMIT_AS, limits)
