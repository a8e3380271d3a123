"""Picks a convolution's algorithm by timing the candidates, and remembers their times for this CPU.

Each CPU has one file in the kernel cache's folder, with the same checksum as a kernel. Its content is the JSON object
`{"format": FORMAT, "times": {key: {algorithm: seconds}}}`. Any fault in it costs a new measurement, and nothing more.
"""

import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

import numpy as np

from tilewright.convolution.algorithm import Algorithm, Operands
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.weights import example_of
from tilewright.convolution.selector import Choice, candidates, select
from tilewright.jit import INT8, Target, cache, engine
from tilewright.jit.target import cpu_name
from tilewright.kernels.elementwise.formula import Formula
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.runtime.memory import fresh_array
from tilewright.runtime.plan import Workspace
from tilewright.runtime.planner import Planner, Settings
from tilewright.support import progress

Times = dict[str, float]
"""The seconds of one run, by algorithm."""

FORMAT = 1
# An entry is about 150 bytes, and a network has a few dozen at each input size.
MOST_ENTRIES = 4096
# The algorithms take turns, so that a busy moment of the machine does not decide. A layer costs about 0.1 s.
_ROUNDS = 3
_TURN_SECONDS = 0.006
# Noise does not explain such a gap, and a slow algorithm would take most of the tuning's time.
_HOPELESS = 3.0


def choose(problem: Problem, settings: Settings, asked: str, optimistic: bool = True, constant: bool = True) -> Choice:
    """`select`, or under `tune` the fastest as measured. Weights that are not `constant` are packed in every run."""
    problem = problem.typical()
    estimated = select(problem, settings.target, asked, settings.exact, optimistic)
    if not (settings.tune and asked == "auto" and problem.flops):
        return estimated
    listed = candidates(problem, settings.target, settings.exact, optimistic)
    allowed = {each.name: each.algorithm for each in listed if each.algorithm and not each.objection}
    if len(allowed) < 2:
        return estimated
    # A release that changes an algorithm changes its estimate too, and so leaves the old times behind.
    key = _digest(problem, settings.threads, constant, [(name, each.cost()[1:]) for name, each in allowed.items()])
    # One measurement at a time: two would disturb each other.
    with engine.lock:
        times = _recall(settings.target, key)
        if times.keys() != allowed.keys():
            times = measure(problem, allowed, settings, constant)
            _remember(settings.target, key, times)
    first, second, *_ = sorted(times, key=times.__getitem__)
    return Choice(first, allowed[first], f"measured {times[second] / times[first]:.2f}x as fast as {second}")


def measure(problem: Problem, algorithms: Mapping[str, Algorithm], settings: Settings, constant: bool = True) -> Times:
    """Each algorithm's median time on channels-last arrays of its own, which go with their packed forms afterwards."""
    window = problem.window
    groups = problem.groups
    x = _ones((problem.batch, *window.size, groups * problem.channels), problem.dtype)
    weight_type = INT8 if problem.levels else problem.dtype
    weights = _ones((groups, *window.taps, problem.channels, problem.out_channels), weight_type)
    zero_point = Array.of(np.zeros(1, problem.dtype)) if problem.levels else None
    epilogue = Epilogue(Formula.of("cast", 1, problem.dtype))
    if problem.pattern:
        weights *= example_of(problem.pattern, weights.shape)
    out = _ones((problem.batch, *window.out_size, groups * problem.out_channels), problem.dtype)
    ports = [x, weights, out]
    constants = Array.of(weights)
    workspace = Workspace()
    runs: dict[str, Callable[[], None]] = {}
    with progress.bar(_title(problem), (1 + _ROUNDS) * len(algorithms)) as advance:
        for name, algorithm in algorithms.items():
            planner = Planner(settings)
            source, given, result = (planner.port(array.shape, array.dtype) for array in ports)
            steps = dense_strides(out.shape[:-1])
            operands = Operands(source, constants if constant else given, result, epilogue, 0, steps, zero_point)
            with engine.lock:
                algorithm.lower(planner, operands)
            runs[name] = partial(planner.finish().run, ports, workspace)
            runs[name]()
            advance()
        turns: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(_ROUNDS):
            best = min(min(times, default=math.inf) for times in turns.values())
            for name, run in runs.items():
                if min(turns[name], default=0) <= _HOPELESS * best:
                    turns[name].append(_time_turn(run))
                advance()
    return {name: statistics.median(times) for name, times in turns.items()}


def _ones(shape: Shape, dtype: np.dtype) -> np.ndarray:
    array = fresh_array(shape, dtype, [stride * dtype.itemsize for stride in dense_strides(shape)])
    array.fill(1)
    return array


def _time_turn(run: Callable[[], None]) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + _TURN_SECONDS
    while (started := time.perf_counter()) < deadline or not times:
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _title(problem: Problem) -> str:
    channels = f"{problem.groups * problem.channels}->{problem.groups * problem.out_channels}"
    size, taps = ("x".join(map(str, sizes)) for sizes in (problem.window.size, problem.window.taps))
    return f"Timing {channels} on {size}, kernel {taps}"


def _recall(target: Target, key: str) -> Times:
    known = _known(_file_name(target))
    if key not in known:
        _merge(known, _read(_file_name(target)))
    return known.get(key, {})


def _remember(target: Target, key: str, times: Times) -> None:
    name = _file_name(target)
    known = _known(name)
    known.pop(key, None)
    known[key] = times
    # Another process may have written meanwhile.
    _merge(known, _read(name))
    cache.write(name, json.dumps({"format": FORMAT, "times": known}).encode())


def _merge(known: dict[str, Times], stored: dict[str, Times]) -> None:
    """Add what is stored as the oldest entries. What this process has already used stays as it is."""
    entries = [*((key, times) for key, times in stored.items() if key not in known), *known.items()]
    known.clear()
    known.update(entries[-MOST_ENTRIES:])


@lru_cache(maxsize=8)
def _known(file_name: str) -> dict[str, Times]:
    """The entries that this process has seen, oldest first. They serve even if the disk cannot be written."""
    return {}


def _read(file_name: str) -> dict[str, Times]:
    try:
        content = json.loads(cache.read(file_name) or b"")
        entries = content["times"] if content["format"] == FORMAT else {}
        return {key: times for key, times in entries.items() if all(0 < each < math.inf for each in times.values())}
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def _file_name(target: Target) -> str:
    return _digest(FORMAT, cpu_name(), target) + ".tuning"


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
