"""What all tests share: a kernel cache of their own, and a fixture that runs a test on every target."""

import os
import tempfile
from dataclasses import replace

import pytest

from tilewright.jit.target import current_target, host_targets
from tilewright.runtime.machine import Machine
from tilewright.runtime.requests import RunLog

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TILEWRIGHT_FALLBACK"] = "0"
# Code that cannot be lowered with open sizes fails, where a user would only wait for more lowerings.
os.environ["TILEWRIGHT_STRICT"] = "1"

# "avx2-vnni" stands for "avx2" as well, so that the suite takes no longer on a CPU with more features.
_BEST_OF_LEVEL = {target.name.partition("-")[0]: target for target in reversed(host_targets())}
_TARGETS = [*reversed(_BEST_OF_LEVEL.values()), replace(host_targets()[0], checked=True)]


def pytest_configure(config):
    # The main process comes here first, so the processes of xdist inherit its folder.
    if not os.environ.get("TILEWRIGHT_CACHE"):
        folder = tempfile.TemporaryDirectory(prefix="tilewright-kernels-")
        config.add_cleanup(folder.cleanup)
        os.environ["TILEWRIGHT_CACHE"] = folder.name


@pytest.fixture
def plans(monkeypatch):
    """The plans that models and layers have run, in order. Those that pack weights are left out."""
    ran, run = [], Machine.run

    def logged(machine, inputs, into=None, log=None):
        log = log or RunLog()
        results = run(machine, inputs, into, log)
        ran.extend(log.plans)
        return results

    monkeypatch.setattr(Machine, "run", logged)
    return ran


@pytest.fixture(params=_TARGETS, ids=lambda target: target.name + "-checked" * target.checked)
def target(request, monkeypatch):
    """The best target of each level that this machine can run, and then the best one in checked mode."""
    monkeypatch.setenv("TILEWRIGHT_ISA", request.param.name)
    monkeypatch.setenv("TILEWRIGHT_CHECK", str(int(request.param.checked)))
    return current_target()
