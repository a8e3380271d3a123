"""The derived Winograd matrices convolve exactly, and the code generated from them multiplies by them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.launch import launch
from tilewright.jit import FLOAT64
from tilewright.kernels.convolution.cook_toom import cook_toom
from tilewright.kernels.convolution.linear_map import apply_matrix


@pytest.mark.parametrize("r", [1, 2, 3, 5, 7])
@pytest.mark.parametrize("m", [1, 2, 3, 4, 6])
def test_the_matrices_slide_the_taps_over_the_data_exactly(m, r):
    a, g, b = (np.array(matrix, object) for matrix in cook_toom(m, r))
    n = m + r - 1
    assert (a.shape, g.shape, b.shape) == ((m, n), (n, r), (n, n))
    # The algorithm is bilinear, so each pair of one tap and one datum settles it for all inputs.
    for output, tap, datum in np.ndindex(m, r, n):
        assert sum(a[output] * g[:, tap] * b[:, datum]) == (datum == output + tap)


@pytest.mark.parametrize(("m", "r"), [(1, 1), (2, 2), (2, 3), (3, 3), (4, 3), (6, 3), (2, 5), (4, 5), (2, 7)])
def test_the_generated_transforms_equal_their_matrices(m, r):
    def kernel(k, matrix):
        x, out = k.tensor("x", FLOAT64, 1), k.tensor("out", FLOAT64, 1)
        for row, value in enumerate(apply_matrix(k, matrix, [x.load(at) for at in range(len(matrix[0]))])):
            out.store(row, value=value)

    for matrix in cook_toom(m, r):
        x, out = np.random.default_rng(0).normal(size=len(matrix[0])), np.full(len(matrix), np.nan)
        launch(kernel, matrix, x=x, out=out)
        assert_allclose(out, np.array(matrix, float) @ x, rtol=1e-13, atol=1e-13)
