"""`tw.winograd_matrices`."""

from fractions import Fraction

import numpy as np
import pytest

import tilewright as tw


@pytest.mark.parametrize(("m", "r"), [(1, 1), (1, 4), (3, 1), (2, 2), (2, 3), (4, 3), (6, 3), (2, 5), (9, 8)])
def test_the_matrices_filter_exactly(m, r):
    n = m + r - 1
    outputs, weights, inputs = matrices = tw.winograd_matrices(m, r)
    assert [matrix.shape for matrix in matrices] == [(m, n), (n, r), (n, n)]
    assert all(type(entry) is Fraction for matrix in matrices for entry in matrix.flat)
    # The algorithm is bilinear, so one tap and one input at a time prove it.
    for tap, place in np.ndindex(r, n):
        assert list(outputs @ (weights[:, tap] * inputs[:, place])) == [place == tap + at for at in range(m)]


def test_each_call_gives_its_own_arrays():
    tw.winograd_matrices(2, 3)[0][:] = 7
    assert tw.winograd_matrices(np.int64(2), 3)[0][0, 0] == 1


@pytest.mark.parametrize(
    ("m", "r", "message"),
    [(0, 3, "at least 1"), (2, -1, "at least 1"), (2.5, 3, "m is"), (2, "3", "r is"), (1000, 3, "at most 64")],
)
def test_bad_arguments_are_named(m, r, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        tw.winograd_matrices(m, r)
