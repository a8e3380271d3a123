"""Measuring Tilewright against its peers: the one method behind every ratio that the project reports."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tilewright.cli.engines import FULL_PRECISION, PEERS, start_peers, tilewright_engine
from tilewright.cli.inputs import Feeds

# Taking turns spreads any drift in clock speed or load over all the engines.
ROUNDS = 5
# ONNX Runtime's workers spin on after a run, and would take cores from the next engine.
PAUSE_SECONDS = 0.15
# The promise on a whole model's float32 outputs, as a share of the reference's largest magnitude.
TOLERANCE = 1e-4


class Difference(NamedTuple):
    """The largest gap between two engines' outputs: as it is, and over the largest magnitude in that output."""

    absolute: float
    relative: float


@dataclass(frozen=True)
class Result:
    engine: str
    version: str
    precision: str
    seconds: float
    """The median time of a call."""
    difference: Difference
    """From Tilewright's outputs."""


@dataclass(frozen=True)
class Comparison:
    ours: Result
    peers: list[Result]
    skipped: dict[str, str]
    """Why each missing peer is missing."""

    @property
    def rivals(self) -> list[Result]:
        """The peers that compute in our precision."""
        return [peer for peer in self.peers if peer.precision == FULL_PRECISION]

    @property
    def fastest_rival(self) -> Result | None:
        return min(self.rivals, key=lambda peer: peer.seconds, default=None)

    @property
    def disagreeing(self) -> list[Result]:
        return [peer for peer in self.rivals if peer.difference.relative > TOLERANCE]

    def ratio(self, peer: Result) -> float:
        """Above 1, Tilewright is the faster."""
        return peer.seconds / self.ours.seconds


def compare(model: tw.Model, source: Path | bytes, feeds: Feeds, seconds: float) -> Comparison:
    """Time `model`, and every installed peer on its `source` with as many threads, for about `seconds` each."""
    ours = tilewright_engine(model, feeds)
    our_outputs = ours.run()
    peers, skipped = start_peers(source, feeds, model.threads)
    engines = [ours, *peers]
    times = time_in_turns([engine.run for engine in engines], seconds)
    results = [
        Result(engine.name, engine.version, engine.precision, median, largest_difference(our_outputs, engine.run()))
        for engine, median in zip(engines, times)
    ]
    return Comparison(results[0], results[1:], skipped)


def time_alone(call: Callable[[], object], seconds: float, why: str) -> Comparison:
    """Time a call of ours that no peer can match, for the reason `why`."""
    ours = Result("Tilewright", tw.__version__, FULL_PRECISION, time_in_turns([call], seconds)[0], Difference(0, 0))
    return Comparison(ours, [], dict.fromkeys(PEERS, why))


def time_in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The median time of each call, from about `seconds` of it, spread over several rounds."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples):
            time.sleep(PAUSE_SECONDS)
            call()  # Not timed: it wakes the engine's threads and brings its weights back into the caches.
            deadline = time.perf_counter() + seconds / ROUNDS
            while True:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                times.append(end - start)
                if end >= deadline:
                    break
    return [statistics.median(times) for times in samples]


def largest_difference(outputs: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> Difference:
    """The worst gap over all outputs. It is infinite if they differ in shape, or in where they are not finite."""
    if [np.shape(output) for output in outputs] != [np.shape(reference) for reference in references]:
        return Difference(math.inf, math.inf)
    absolute = relative = 0.0
    for pair in zip(outputs, references):
        output, reference = (np.asarray(array, np.float64) for array in pair)
        finite = np.isfinite(output) & np.isfinite(reference)
        if not np.array_equal(output[~finite], reference[~finite], equal_nan=True):
            return Difference(math.inf, math.inf)
        if gap := float(np.abs(output[finite] - reference[finite]).max(initial=0)):
            scale = float(np.abs(reference[finite]).max())
            absolute, relative = max(absolute, gap), max(relative, gap / scale if scale else math.inf)
    return Difference(absolute, relative)
