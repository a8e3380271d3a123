"""The matrices of Winograd's minimal filtering algorithms, for users."""

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.convolution.cook_toom import cook_toom
from tilewright.ops.attributes import checked

# The derivation takes n³ operations on ever longer fractions: half a second at this size, which no float can use.
_MOST_POINTS = 64


def winograd_matrices(m: int, r: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aᵀ (m, n), G (n, r) and Bᵀ (n, n) of F(m, r), as arrays of exact `Fraction`s, where n = m + r - 1.

    Aᵀ @ ((G @ g) * (Bᵀ @ d)) is the m outputs of the r taps g sliding over the n inputs d, in n multiplications.
    """
    m = checked("m", int, m)
    r = checked("r", int, r)
    if min(m, r) < 1:
        raise InvalidArgumentError(f"m is {m} and r is {r}, but the outputs and the taps must each be at least 1.")
    if m + r - 1 > _MOST_POINTS:
        raise InvalidArgumentError(f"m is {m} and r is {r}, but m + r - 1 must be at most {_MOST_POINTS}.")
    outputs, weights, inputs = (np.array(matrix, object) for matrix in cook_toom(m, r))
    return outputs, weights, inputs
