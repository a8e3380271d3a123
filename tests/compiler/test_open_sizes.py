"""Lowering with open sizes never fails unseen, and its work grows no faster than the graph."""

import sys

import numpy as np
import pytest

from tests.models import load, node
from tilewright.ops.movement.indexing import Concat
from tilewright.sizes.size import is_open


def test_code_that_fails_only_on_open_sizes_fails_a_test(monkeypatch):
    lower = Concat.lower

    def faulty(self, site, *inputs):
        if is_open(*inputs[0].shape):
            raise TypeError("this code needs an int")
        return lower(self, site, *inputs)

    monkeypatch.setattr(Concat, "lower", faulty)
    x = np.arange(5, dtype=np.float32)
    with pytest.raises(AssertionError, match="this code needs an int"):
        load([node("Concat", "x x", axis=0)], {"x": x})(x)


def calls_to_join(count):
    """How many function calls the first run of a Concat makes, on so many inputs of open lengths."""
    inputs = {f"x{number}": np.full(2 + number % 5, number, np.float32) for number in range(count)}
    model = load([node("Concat", " ".join(inputs), axis=0)], inputs)
    calls = 0

    def count_call(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count_call)
    try:
        joined = model(*inputs.values())
    finally:
        sys.setprofile(None)
    np.testing.assert_array_equal(joined, np.concatenate(list(inputs.values())))
    return calls


def test_a_concat_of_open_lengths_takes_linear_work():
    calls_to_join(40)  # Compiles the kernels.
    assert calls_to_join(800) < 9 * calls_to_join(100)
