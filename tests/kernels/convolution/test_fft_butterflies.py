"""The tables that steer the passes of an FFT."""

import numpy as np
import pytest

from tilewright.jit import FLOAT32
from tilewright.kernels.convolution.fft_butterflies import mirror_count, radices, tables


@pytest.mark.parametrize("lengths", [(2,), (128,), (1, 8), (16, 32), (4, 1, 8)])
def test_mirrors_cover_each_frequency_once(lengths):
    passes, _, mirrors = tables(lengths, FLOAT32)
    assert len(mirrors) == mirror_count(lengths)
    assert sorted(point for pair in mirrors.tolist() for point in set(pair)) == list(range(np.prod(lengths)))
    assert passes[:, 0].tolist() == [radix for length in lengths for radix in radices(length)]
