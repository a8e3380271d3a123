"""Picks a convolution's algorithm by timing the candidates, and remembers their times for this CPU.

Each CPU has one file in the kernel cache's folder, with the same checksum as a kernel. Its content is the JSON object
`{"format": FORMAT, "times": {key: {label: seconds}}}`. Any fault in it costs a new measurement, and nothing more.
"""

import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from tilewright.convolution.algorithm import Algorithm, Operands
from tilewright.convolution.planar import OnPlanes
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.weights import example_of
from tilewright.convolution.selector import Candidate, Choice, allowed, candidates, fastest, layout_candidates, select
from tilewright.jit import INT8, Target, cache, engine
from tilewright.jit.host import cpu_name
from tilewright.kernels.elementwise.formula import Formula
from tilewright.routines.elementwise import copy, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, Shape, dense_strides
from tilewright.runtime.memory import fresh_array
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace
from tilewright.support import progress

Times = dict[str, float]
"""The seconds of one run, by the candidate's label."""

FORMAT = 1
# An entry is about 150 bytes, and a network has a few dozen at each input size.
MOST_ENTRIES = 4096
# The algorithms take turns, so that a busy moment of the machine does not decide. A layer costs about 0.1 s.
_ROUNDS = 3
_TURN_SECONDS = 0.006
# Noise does not explain such a gap, and a slow algorithm would take most of the tuning's time.
_HOPELESS = 3.0


def choose(problem: Problem, settings: Settings, asked: str, optimistic: bool = True, constant: bool = True) -> Choice:
    """The choice of `select`, or under `tune` the fastest as measured, with weights that may not be `constant`."""
    problem = problem.typical()
    estimated = select(problem, settings.target, asked, settings.exact, optimistic)
    if not (settings.tune and asked == "auto"):
        return estimated
    listed = candidates(problem, settings.target, settings.exact, optimistic)
    return _measured_choice(problem, allowed(listed), settings, constant) or estimated


def choose_layout(choice: Choice, settings: Settings, asked: str, constant: bool = True) -> Choice:
    """How to run a choice on NCX arrays. The bits of the result stay those of `choice`."""
    listed = [each for each in layout_candidates(choice) if each.algorithm]
    return choose_among(choice.algorithm.problem, listed, settings, asked, constant, on_planes=True)


def choose_among(
    problem: Problem,
    usable: Sequence[Candidate],
    settings: Settings,
    asked: str,
    constant: bool,
    on_planes: bool = False,
) -> Choice:
    """The fastest of some candidates for a problem of typical sizes: as estimated, or under `tune` as measured."""
    if not (settings.tune and asked == "auto"):
        return fastest(usable)
    return _measured_choice(problem, usable, settings, constant, on_planes) or fastest(usable)


def _measured_choice(
    problem: Problem, usable: Sequence[Candidate], settings: Settings, constant: bool, on_planes: bool = False
) -> Choice | None:
    """The candidate with the lowest time, measured now or recalled. None if there is nothing to compare."""
    algorithms = {each.label: each.algorithm for each in usable if each.algorithm}
    if len(algorithms) < 2 or not problem.flops:
        return None
    # A release that changes an algorithm changes its estimate too, and so leaves the old times behind.
    estimates = [(label, algorithm.cost()[1:]) for label, algorithm in algorithms.items()]
    key = _digest(problem, settings.threads, constant, estimates)
    # One measurement at a time: two would disturb each other.
    with engine.lock:
        times = _recall(settings.target, key)
        if times.keys() != algorithms.keys():
            times = measure(problem, algorithms, settings, constant, on_planes)
            _remember(settings.target, key, times)
    first, second, *_ = sorted(usable, key=lambda each: times[each.label])
    return Choice(first, f"measured {times[second.label] / times[first.label]:.2f}x as fast as {second.label}")


def measure(
    problem: Problem,
    algorithms: Mapping[str, Algorithm],
    settings: Settings,
    constant: bool = True,
    on_planes: bool = False,
) -> Times:
    """Each algorithm's median time, on arrays that are made for the purpose: channels-last, or NCX if `on_planes`."""
    window = problem.window
    groups = problem.groups
    x = _image(problem, window.size, problem.channels, on_planes)
    if problem.input_zeros and not problem.quantisation:
        _add_zeros(np.moveaxis(x, 1, -1) if on_planes else x, problem.input_zeros)
    weight_type = INT8 if problem.quantisation else problem.dtype
    weights = _ones((groups, *window.taps, problem.channels, problem.out_channels), weight_type)
    zero_point = Array.of(np.zeros(1, problem.dtype)) if problem.quantisation else None
    epilogue = Epilogue(Formula.of("cast", 1, problem.dtype))
    if problem.sparsity:
        weights *= example_of(problem.sparsity, weights.shape)
    out = _image(problem, window.out_size, problem.out_channels, on_planes)
    ports = [x, weights, out]
    workspace = Workspace()
    runs: dict[str, Callable[[], None]] = {}
    with progress.bar(_title(problem), (1 + _ROUNDS) * len(algorithms)) as advance:
        for name, algorithm in algorithms.items():
            planner = Planner(settings)
            source, given, result = (planner.port(array.shape, array.dtype) for array in ports)
            steps = dense_strides((problem.batch, *window.out_size))
            # Each algorithm has a constant of its own, since one constant keeps only a few packed forms.
            own_weights = Array.of(weights) if constant else given
            operands = Operands(source, own_weights, result, epilogue, 0, steps, zero_point)
            with engine.lock:
                if on_planes:
                    _lower_on_planes(planner, algorithm, operands)
                else:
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


def _lower_on_planes(planner: Planner, algorithm: Algorithm, operands: Operands) -> None:
    """Lower for operands whose `x` and `out` are NCX, with the reorders that a channels-last algorithm needs."""
    channels_last = (0, *range(2, operands.x.rank), 1)
    x = operands.x.transposed(channels_last)
    out = operands.out.transposed(channels_last)
    if isinstance(algorithm, OnPlanes):
        return algorithm.lower(planner, operands._replace(x=x, out=out))
    result = planner.empty(out.shape, out.dtype)
    algorithm.lower(planner, operands._replace(x=with_rows(planner, x), out=result))
    copy(planner, result, out)


def _image(problem: Problem, size: Shape, group_channels: int, on_planes: bool) -> np.ndarray:
    channels = problem.groups * group_channels
    return _ones((problem.batch, channels, *size) if on_planes else (problem.batch, *size, channels), problem.dtype)


def _add_zeros(image: np.ndarray, share: float) -> None:
    """Give a channels-last image about this share of zeros. As after a ReLU, some channels have many and some few."""
    generator = np.random.default_rng(0)
    by_channel = generator.beta(share, 1 - share, image.shape[-1])
    image *= generator.random(image.shape[-2:]) >= by_channel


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
