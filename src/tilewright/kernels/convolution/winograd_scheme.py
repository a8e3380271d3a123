"""The sizes and the matrices of one two-dimensional Winograd transform."""

import math
from typing import NamedTuple

import numpy as np

from tilewright.kernels.convolution.cook_toom import Matrix, cook_toom, integer_cook_toom, noise_gain

# The order in which `cook_toom` gives Aᵀ, G and Bᵀ.
OUTPUT, WEIGHTS, INPUT = range(3)


class Scheme(NamedTuple):
    """F(outputs, taps), down and across. An axis with one output and one tap is left as it is."""

    outputs: tuple[int, int]
    taps: tuple[int, int]
    is_integer: bool = False
    """Whether the scheme transforms quantised levels into integers, which int16 products then multiply exactly."""

    @property
    def patch(self) -> tuple[int, int]:
        return self.outputs[0] + self.taps[0] - 1, self.outputs[1] + self.taps[1] - 1

    @property
    def points(self) -> int:
        return self.patch[0] * self.patch[1]

    def matrices(self, which: int) -> tuple[Matrix, Matrix]:
        derive = integer_cook_toom if self.is_integer else cook_toom
        down, across = (derive(m, r)[which] for m, r in zip(self.outputs, self.taps))
        return down, across

    def growth(self) -> list[tuple[int, int]]:
        """For each point of an integer scheme, how many times as large as a level its pixel and its weight can be.

        Levels lie in a range that includes 0, so the entries of one sign cannot add to those of the other.
        """
        input_rows, weight_rows = (
            [np.array(matrix, np.int64) for matrix in self.matrices(which)] for which in (INPUT, WEIGHTS)
        )
        growth = []
        for pixels, weights in zip(np.kron(*input_rows), np.kron(*weight_rows)):
            growth.append((int(max(pixels[pixels > 0].sum(), -pixels[pixels < 0].sum())), int(np.abs(weights).sum())))
        return growth

    def noise_gain(self) -> float:
        """How many times a direct sum's error the worst output has, if each point has the same relative error."""
        return math.prod(map(noise_gain, self.outputs, self.taps))
