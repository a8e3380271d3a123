"""Which slow inputs the fuzzers count as valid long work, and which as findings."""

from contextlib import suppress

import numpy as np
import pytest

import tilewright as tw
from fuzz.timeouts import asks_for_long_work
from tests.models import node, run
from tilewright.ops.reduction import ReduceSum


def sum_of_ones(shape):
    with suppress(tw.Error):
        run([node("Expand", "x shape", "ones"), node("ReduceSum", "ones")], {"x": np.float32([1])}, {"shape": shape})


@pytest.mark.parametrize(("shape", "is_excused"), [([2**23], True), ([9], False), ([0, 2**31], False), ([-5], False)])
def test_a_large_result_excuses_a_timeout_but_an_empty_or_refused_one_does_not(shape, is_excused):
    assert asks_for_long_work(TimeoutError(), lambda: sum_of_ones(shape)) == is_excused


def test_a_large_result_does_not_excuse_slow_planning(monkeypatch):
    def too_slow(*_):
        raise TimeoutError

    monkeypatch.setattr(ReduceSum, "lower", too_slow)
    with pytest.raises(TimeoutError) as caught:
        sum_of_ones([2**23])
    assert not asks_for_long_work(caught.value, lambda: sum_of_ones([2**23]))
