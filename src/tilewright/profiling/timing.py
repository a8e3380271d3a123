"""Times each step of a run, and sets it against what the CPU could do."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.jit import FLOAT32
from tilewright.kernels.peak import chains, peak
from tilewright.kernels.stream import SUMS, stream
from tilewright.runtime.plan import Step, Workspace
from tilewright.runtime.planner import Planner, Settings
from tilewright.support import progress

_LEAST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 3, 25, 0.5
# Several times the last cache that a few cores can reach.
_STREAMED_BYTES = 256 << 20


@dataclass(frozen=True)
class Explanation:
    """The steps of one run. It prints as a table."""

    steps: Sequence[Step]
    peak_flops: float
    """The float32 operations in a second that these threads reach when they do nothing else."""
    target: str
    threads: int
    precision: str = "float32"
    """The one that was asked for. Each step has the one that it runs in."""

    def __str__(self) -> str:
        seconds, flops = sum(step.seconds for step in self.steps), sum(step.flops for step in self.steps)
        is_pruned = any(step.zeros for step in self.steps)
        has_integers = self.precision == "fast" or any("int" in step.precision for step in self.steps)
        titles = ["ops", "name", "output", "algorithm"]
        titles += ["precision"] if has_integers else []
        numbers = ["ms", "time", "of peak", "zeros", "gain"] if is_pruned else ["ms", "time", "of peak"]
        titles += [*numbers, "reason"]
        total = {"ops": "total", "ms": f"{seconds * 1e3:.3f}", "of peak": self._of_peak(flops, seconds)}
        rows = [{title: title for title in titles}, *(self._cells(step, seconds) for step in self.steps), total]
        formats = {
            title: f"{'>' if title in numbers else '<'}{max(len(row.get(title, '')) for row in rows)}"
            for title in titles
        }
        lines = ["  ".join(format(row.get(title, ""), formats[title]) for title in titles) for row in rows]
        footer = (
            f"The FMA peak is {self.peak_flops / 1e9:.0f} GFLOP/s ({self.target}, threads: {self.threads}). "
            "Shares of it count the work by the op's definition, so Winograd can pass 100%."
        )
        if has_integers:
            footer += " So can integers."
        if is_pruned:
            footer += " So can skipping zeros, whose gain is an estimate against the best dense algorithm."
        return "\n".join([*(line.rstrip() for line in lines), footer])

    __repr__ = __str__

    def _cells(self, step: Step, total_seconds: float) -> dict[str, str]:
        return {
            "ops": "+".join(step.ops),
            "name": ascii(step.name)[1:-1][-32:],
            "output": "x".join(map(str, step.shape)),
            "algorithm": f"{step.algorithm} (host)" if step.is_host else step.algorithm,
            "precision": step.precision,
            "ms": f"{step.seconds * 1e3:.3f}",
            "time": f"{step.seconds / (total_seconds or 1):.1%}",
            "of peak": self._of_peak(step.flops, step.seconds),
            "zeros": f"{step.zeros:.1%}" if step.zeros else "",
            "gain": f"{step.gain:.2f}x" if step.zeros else "",
            "reason": step.reason,
        }

    def _of_peak(self, flops: int, seconds: float) -> str:
        return f"{flops / seconds / self.peak_flops:.0%}" if flops and seconds else ""


@progress.activity("timing each step")
def explain(run: Callable[[dict[int, float]], Sequence[Step]], settings: Settings) -> Explanation:
    """`run(seconds)` runs once, fills `seconds` as `Plan.run` does, and returns its steps. Times are medians."""
    steps = run({})
    times: list[list[float]] = []
    started = time.perf_counter()
    while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and time.perf_counter() - started < _ENOUGH_SECONDS):
        seconds: dict[int, float] = {}
        times.append([seconds.get(id(step), 0.0) for step in run(seconds)])
    timed = [replace(step, seconds=statistics.median(each)) for step, each in zip(steps, zip(*times))]
    return Explanation(timed, measure_peak(settings), settings.target.name, settings.threads, settings.precision)


def measure_peak(settings: Settings) -> float:
    """Float32 operations in a second."""
    # About 4 ms for each thread.
    data = np.zeros((4 * settings.threads, chains(settings.target), settings.target.lanes(FLOAT32)), FLOAT32)
    rounds = 6_000_000 // data.shape[1]
    return 2 * data.size * rounds / _best_seconds(settings, peak, data, rounds=rounds)


@progress.activity("timing the memory")
def measure_bandwidth(settings: Settings) -> float:
    """Bytes read from main memory in a second."""
    tasks, lanes = 4 * settings.threads, settings.target.lanes(FLOAT32)
    rows = _STREAMED_BYTES // (tasks * SUMS * settings.target.vector_bytes)
    # Filled, because pages that were never written are all one page of zeros, which stays in the cache.
    data = np.full((tasks, rows, SUMS, lanes), 0, FLOAT32)
    return data.nbytes / _best_seconds(settings, stream, data)


def _best_seconds(settings: Settings, kernel: Callable[..., None], data: np.ndarray, **sizes: int) -> float:
    """The least time of a kernel that has one task for each entry of `data`."""
    planner = Planner(replace(settings, target=replace(settings.target, checked=False)))
    planner.call(planner.kernel(kernel), len(data), x=planner.port(data.shape, FLOAT32), **sizes)
    plan, workspace, best = planner.finish(), Workspace(), np.inf
    for _ in range(8):
        started = time.perf_counter()
        plan.run([data], workspace)
        best = min(best, time.perf_counter() - started)
    return best
