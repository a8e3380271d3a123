"""Times each step of a run, and sets it against what the CPU could do."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.jit import FLOAT32
from tilewright.kernels.peak import chains, peak
from tilewright.kernels.stream import SUMS, stream
from tilewright.profiling.explanation import Explanation
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.step import Step
from tilewright.runtime.workspace import Workspace
from tilewright.support import progress

_LEAST_RUNS = 3
_MOST_RUNS = 25
_ENOUGH_SECONDS = 0.5
# Several times the last cache that a few cores can reach.
_STREAMED_BYTES = 256 << 20


@progress.activity("timing each step")
def explain(run: Callable[[dict[int, float]], Sequence[Step]], settings: Settings) -> Explanation:
    """Find each step's median time. `run(seconds)` runs once, fills `seconds` as `Plan.run` does, and gives steps."""
    steps = run({})
    times: list[list[float]] = []
    started = time.perf_counter()
    while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() - started < _ENOUGH_SECONDS):
        seconds: dict[int, float] = {}
        for step in steps:
            if step.tally is not None:
                step.tally[0] = 0
        times.append([seconds.get(id(step), 0.0) for step in run(seconds)])
    # A step that runs several times is listed as often, with one tally for all.
    repeats = Counter(id(step.tally) for step in steps)
    timed = [
        replace(step, seconds=statistics.median(each), skipped=_skipped_share(step) / repeats[id(step.tally)])
        for step, each in zip(steps, zip(*times))
    ]
    return Explanation(timed, measure_peak(settings), settings.target.name, settings.threads)


def _skipped_share(step: Step) -> float:
    return 2 * int(step.tally[0]) / step.flops if step.tally is not None and step.flops else 0.0


def measure_peak(settings: Settings) -> float:
    """The most float32 operations that the threads do in a second."""
    # About 4 ms for each thread.
    data = np.zeros((4 * settings.threads, chains(settings.target), settings.target.lanes(FLOAT32)), FLOAT32)
    rounds = 6_000_000 // data.shape[1]
    return 2 * data.size * rounds / _best_seconds(settings, peak, data, rounds=rounds)


@progress.activity("timing the memory")
def measure_bandwidth(settings: Settings) -> float:
    """The most bytes that the threads read from main memory in a second."""
    tasks = 4 * settings.threads
    lanes = settings.target.lanes(FLOAT32)
    rows = _STREAMED_BYTES // (tasks * SUMS * settings.target.vector_bytes)
    # Filled, because pages that were never written are all one page of zeros, which stays in the cache.
    data = np.full((tasks, rows, SUMS, lanes), 0, FLOAT32)
    return data.nbytes / _best_seconds(settings, stream, data)


def _best_seconds(settings: Settings, kernel: Callable[..., None], data: np.ndarray, **sizes: int) -> float:
    """The least time of a kernel that has one task for each entry of `data`."""
    planner = Planner(replace(settings, target=replace(settings.target, checked=False)))
    planner.call(planner.kernel(kernel), len(data), x=planner.port(data.shape, FLOAT32), **sizes)
    plan = planner.finish()
    workspace = Workspace()
    best = np.inf
    for _ in range(8):
        started = time.perf_counter()
        plan.run([data], workspace)
        best = min(best, time.perf_counter() - started)
    return best
