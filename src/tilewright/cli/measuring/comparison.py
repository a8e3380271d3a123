"""Measuring Tilewright against its peers: the one method behind every ratio that the project reports."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.files.outputs import tensors_of
from tilewright.cli.measuring.accuracy import (
    FAST_TOLERANCE,
    QUANTISED_TOLERANCE,
    TOLERANCE,
    Difference,
    Verdict,
    judge,
    largest_difference,
)
from tilewright.cli.measuring.engines import (
    FAITHFUL_PRECISIONS,
    FAST_PRECISION,
    FULL_PRECISION,
    PEERS,
    quantises_activations,
    start_peers,
    tilewright_engine,
    with_integer_precisions,
)
from tilewright.cli.measuring.float64 import Float64Model
from tilewright.support import progress

# Taking turns spreads any drift in clock speed or load over all the engines. A shared machine's speed changes from one
# second to the next, so a longer measurement gets more turns before it gets longer ones.
LEAST_ROUNDS = 5
MOST_ROUNDS = 15
_TURN_SECONDS = 0.1
# ONNX Runtime's workers spin on after a run, and would take cores from the next engine.
PAUSE_SECONDS = 0.15


@dataclass(frozen=True)
class Timing:
    engine: str
    version: str
    precision: str
    seconds: float
    """The median time of a call."""
    difference: Difference
    """How far this engine's outputs are from Tilewright's."""
    verdict: Verdict | None = None
    """What a run in float64 says of this peer. That run is made only if some peer is beyond the tolerance."""


@dataclass(frozen=True)
class Comparison:
    ours: Timing
    peers: list[Timing]
    skipped: dict[str, str]
    """By name, why a peer or the run in float64 was left out."""
    is_quantised: bool = False
    """Whether the file quantises its activations."""
    other_precision: Timing | None = None
    """Tilewright with precision="fast" if ours is in float32, and the other way round."""

    @property
    def tolerance(self) -> float:
        if self.is_quantised:
            return QUANTISED_TOLERANCE
        return FAST_TOLERANCE if self.ours.precision == FAST_PRECISION else TOLERANCE

    @property
    def rivals(self) -> list[Timing]:
        """The peers that compute in no lower precision than the file asks for."""
        return [peer for peer in self.peers if peer.precision in FAITHFUL_PRECISIONS]

    @property
    def fastest_rival(self) -> Timing | None:
        return min(self.rivals, key=lambda peer: peer.seconds, default=None)

    @property
    def disagreeing(self) -> list[Timing]:
        return [peer for peer in self.rivals if peer.difference.relative > self.tolerance]

    @property
    def distances_from_float64(self) -> list[float]:
        """Tilewright's distance and then each peer's, or nothing if there was no run in float64."""
        verdicts = [peer.verdict for peer in self.peers if peer.verdict]
        return [verdicts[0].ours, *(verdict.theirs for verdict in verdicts)] if verdicts else []

    @property
    def keeps_promise(self) -> bool:
        """Whether the outputs are as accurate as promised, judged by ONNX Runtime or else by the next peer."""
        if not self.rivals or self.rivals[0].difference.relative <= self.tolerance:
            return True
        verdict = self.rivals[0].verdict
        return verdict is not None and verdict.is_acceptable

    def ratio(self, peer: Timing) -> float:
        """The peer's time over Tilewright's. Above 1, Tilewright is the faster."""
        return peer.seconds / self.ours.seconds


def compare(
    model: tw.Model,
    source: Path | bytes,
    feeds: Feeds,
    seconds: float,
    other_precision: tw.Model | None = None,
    align: Callable[[list[np.ndarray], list[np.ndarray]], list[np.ndarray]] | None = None,
    peer_names: Sequence[str] | None = None,
) -> Comparison:
    """Time `model`, and every installed peer on its `source` with as many threads, for about `seconds` each.

    `other_precision` is the same model in Tilewright's other precision, which then takes its turns too.
    `align(ours, theirs)` puts their outputs in our order, for a model whose results may change places.
    `peer_names` leaves out the other peers.
    """
    ours = tilewright_engine(model, feeds)
    our_outputs = _tensors(ours.run())
    with progress.activity("starting the peers"):
        peers, skipped = start_peers(source, feeds, model.threads, peer_names)
    if is_quantised := quantises_activations(model):
        ours, peers = with_integer_precisions(model, feeds, ours, peers)
    engines = [ours, *peers]
    if other_precision is not None:
        engines.append(tilewright_engine(other_precision, feeds))
    times = time_in_turns([engine.run for engine in engines], seconds, pauses=model.threads > 1)

    def aligned(theirs: Iterable[Any]) -> list[np.ndarray]:
        return _tensors(theirs) if align is None else align(our_outputs, _tensors(theirs))

    outputs = [aligned(engine.run()) for engine in engines]
    results = [
        Timing(engine.name, engine.version, engine.precision, median, largest_difference(our_outputs, its_outputs))
        for engine, median, its_outputs in zip(engines, times, outputs)
    ]
    other = results.pop() if other_precision is not None else None
    comparison = Comparison(results[0], results[1:], skipped, is_quantised, other)
    if not comparison.disagreeing:
        return comparison
    try:
        exact = aligned(Float64Model(source).run(feeds).values())
    except tw.Error as error:
        return replace(comparison, skipped=skipped | {"The run in float64": str(error)})
    verdicts = [judge(our_outputs, peer_outputs, exact, comparison.tolerance) for peer_outputs in outputs[1:]]
    return replace(comparison, peers=[replace(peer, verdict=each) for peer, each in zip(comparison.peers, verdicts)])


def _tensors(outputs: Iterable[Any]) -> list[np.ndarray]:
    return list(tensors_of({str(number): output for number, output in enumerate(outputs)}).values())


def time_alone(call: Callable[[], object], seconds: float, why: str, precision: str = FULL_PRECISION) -> Comparison:
    """Time a call of ours that no peer can match, for the reason `why`."""
    ours = Timing("Tilewright", tw.__version__, precision, time_in_turns([call], seconds)[0], Difference(0, 0))
    return Comparison(ours, [], dict.fromkeys(PEERS, why))


def time_in_turns(calls: Sequence[Callable[[], object]], seconds: float, *, pauses: bool = True) -> list[float]:
    """The median time of each call, from about `seconds` of it, spread over several rounds.

    `pauses` lets the last engine's workers stop spinning before each turn. On one thread there are none.
    """
    samples: list[list[float]] = [[] for _ in calls]
    rounds = max(LEAST_ROUNDS, round(min(seconds / _TURN_SECONDS, MOST_ROUNDS)))
    for number in range(1, rounds + 1):
        with progress.activity(f"timing, round {number} of {rounds}"):
            for call, times in zip(calls, samples):
                time.sleep(PAUSE_SECONDS if pauses else 0)
                times += _time_turn(call, seconds / rounds)
    return [statistics.median(times) for times in samples]


def _time_turn(call: Callable[[], object], seconds: float) -> list[float]:
    call()  # Not timed: it wakes the engine's threads and brings its weights back into the caches.
    deadline = time.perf_counter() + seconds
    times = []
    while True:
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if end >= deadline:
            return times
