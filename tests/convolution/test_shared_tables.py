"""A long filter's table of offsets is four times its size, so it must go when its layer does."""

import gc
import tracemalloc

import pytest

import tilewright as tw
from tests.reference import random


@pytest.mark.parametrize("algorithm", ["direct", "im2col"])
def test_dropped_layers_leave_no_tables(algorithm):
    x = random(1, 1, 100_100)

    def use_layer(taps):
        tw.Conv(x[..., :taps], algorithm=algorithm)(x)

    use_layer(100_000)
    tracemalloc.start()
    try:
        for taps in range(100_001, 100_005):
            use_layer(taps)
        gc.collect()
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept_bytes < 2 * x.nbytes
