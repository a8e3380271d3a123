"""A fingerprint changes with any byte of its ranges, and with nothing else."""

import numpy as np
import pytest

from tilewright.routines.fingerprint import Fingerprinter
from tilewright.runtime.workspace import Workspaces


def fingerprinter_of(*arrays):
    return Fingerprinter([range(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays], Workspaces())


@pytest.mark.parametrize("size", [0, 1, 3, 16, 35, 64, 131, 8192, 8193, 20_001])
def test_the_bytes_inside_count_and_those_outside_do_not(target, size):
    memory = np.zeros(size + 140, np.uint8)
    fingerprinter = fingerprinter_of(memory[3 : 3 + size])
    before = fingerprinter.read(1)
    for place in {*range(140), *range(size, size + 140), *range(0, size, 509)}:
        memory[place] = 1 << place % 8
        assert (fingerprinter.read(1) != before) == (3 <= place < 3 + size), place
        memory[place] = 0


@pytest.mark.parametrize("distance", [1, 2, 4, 8, 16, 1024, 2048, 4096])
def test_changes_that_cancel_in_a_sum_are_seen(distance):
    values = np.zeros(10_000, np.float32)
    fingerprinter = fingerprinter_of(values)
    pairs = [(0, 0), (-0.0, -0.0), (1, 2), (2, 1), (-1, -2), (-1, 2), (1, -2), (0, 1), (1, 0)]
    fingerprints = set()
    for pair in pairs:
        values[[6, 6 + distance]] = pair
        fingerprints.add(fingerprinter.read(1))
    assert len(fingerprints) == len(pairs)


def test_threads_cover_every_range_and_give_one_fingerprint():
    arrays = [np.random.default_rng(size).random(size) for size in (5, 100_000, 64, 30_001)]
    fingerprinter = fingerprinter_of(*arrays)
    for array in arrays:
        before = fingerprinter.read(1)
        assert fingerprinter.read(3) == before
        array[-1] += 1
        assert fingerprinter.read(3) != before
