"""One loaded network at many sizes in turn: its results, their bits, and its memory."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.compiler.realistic import ImageNetwork, SoundNetwork
from tests.models import onnx_runtime
from tests.reference import assert_close
from tests.service.harness import linux

SEEDS = range(int(os.environ.get("TEST_SEEDS", 1)))
"""Each seed compiles dozens of kernels. Set TEST_SEEDS, and TILEWRIGHT_CHECK=1, for a longer search."""
# A batch and a size. Neighbours may share a lowering, and sizes of 1 and whole vectors are where shortcuts lie.
SIZES = {
    ImageNetwork: [(1, 32, 32), (1, 33, 31), (1, 27, 38), (2, 30, 29), (1, 1, 9), (1, 44, 41)],
    SoundNetwork: [(1, 128), (1, 131), (1, 97), (3, 100), (1, 1), (1, 1000)],
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", SIZES)
def test_each_size_in_turn_matches_onnx_runtime_and_owes_nothing_to_earlier_sizes(family, seed):
    network = family(seed)
    model, backwards = (tw.load(network.model.SerializeToString(), threads=threads) for threads in (2, 1))
    results = {size: model.run(network.inputs(size)) for size in SIZES[family]}
    for size in reversed(results):
        inputs = network.inputs(size)
        for name, expected in onnx_runtime(network.model, inputs).items():
            assert_close(results[size][name], expected, 1e-4)
        np.testing.assert_equal(backwards.run(inputs), results[size])
        np.testing.assert_equal(model.run(inputs), results[size])


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@linux
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (ImageNetwork, [(1, height, width) for height in range(44, 32, -1) for width in range(44, 32, -1)]),
        (SoundNetwork, [(1, length) for length in range(1000, 712, -2)]),
    ],
    ids=["image", "sound"],
)
def test_memory_stays_flat_over_many_sizes(family, sizes):
    """The first half of the sizes, which has the largest, fills every cache."""
    network = family(0)
    model = tw.load(network.model.SerializeToString(), threads=2)
    marks = []
    for half in (sizes[::2], sizes[1::2]):
        for size in half:
            model.run(network.inputs(size))
        marks.append(resident_bytes())
    assert marks[1] - marks[0] < 16 << 20
