"""The method of measuring, checked on a clock that the test moves."""

import itertools
import math

import numpy as np
import pytest

from tilewright.cli.measuring import comparison
from tilewright.cli.measuring.accuracy import Difference, largest_difference
from tilewright.cli.measuring.comparison import Comparison, Timing, time_in_turns


class Clock:
    def __init__(self):
        self.now, self.events = 0, []

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.events.append("pause")

    def engine(self, name, durations):
        def call():
            self.events.append(name)
            self.now += next(durations)

        return call


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(comparison, "time", Clock())
    return comparison.time


def test_engines_take_turns_with_a_pause_before_each(clock):
    calls = [clock.engine("ours", itertools.cycle([2, 2, 2, 2, 9])), clock.engine("peer", itertools.repeat(3))]
    assert time_in_turns(calls, seconds=100) == [2, 3]
    turns = [event for event, _ in itertools.groupby(clock.events)]
    assert turns == ["pause", "ours", "pause", "peer"] * comparison.MOST_ROUNDS


def test_the_first_call_after_a_pause_is_not_timed(clock):
    assert time_in_turns([clock.engine("ours", itertools.cycle([50, 1]))], seconds=0) == [1]


def test_a_lower_precision_is_neither_the_rival_nor_a_disagreement():
    def result(name, precision, seconds, gap):
        return Timing(name, "1.0", precision, seconds, Difference(gap, gap))

    peers = [result("slow", "f32", 4, 2e-4), result("fast", "f32", 3, 1e-6), result("rough", "bf16", 1, 1e-2)]
    outcome = Comparison(result("ours", "f32", 2, 0), peers, {})
    assert outcome.fastest_rival.engine == "fast"
    assert outcome.ratio(outcome.fastest_rival) == 1.5
    assert [peer.engine for peer in outcome.disagreeing] == ["slow"]


@pytest.mark.parametrize(
    ("outputs", "references", "expected"),
    [
        ([[100, 1], [1.5]], [[100, 3], [2]], (2, 0.25)),
        ([[math.nan, math.inf, 1]], [[math.nan, math.inf, 2]], (1, 0.5)),
        ([[], [0]], [[], [0]], (0, 0)),
        ([np.uint8([1])], [np.uint8([4])], (3, 0.75)),
        ([1.0], [2.0], (1, 0.5)),
        ([[1]], [[0]], (1, math.inf)),
        ([[math.nan]], [[1]], (math.inf, math.inf)),
        ([[1, 1]], [[1]], (math.inf, math.inf)),
        ([[1]], [[1], [1]], (math.inf, math.inf)),
    ],
)
def test_the_difference_is_the_worst_of_any_output(outputs, references, expected):
    assert largest_difference(outputs, references) == expected
