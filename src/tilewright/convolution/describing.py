"""Adds to a problem what its arrays and the settings tell the selector."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.convolution.problem import Levels, Problem
from tilewright.convolution.pruned.weights import with_pattern
from tilewright.jit import FLOAT32, INT8, INT32
from tilewright.kernels.int16 import MOST_SCALED_TERMS
from tilewright.routines.weight_facts import can_be_scaled, has_small_pairs, is_known
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Settings


class Quantisation(NamedTuple):
    """What an op on bytes has beyond its float twin."""

    zero_point: Array
    result_type: np.dtype
    """That of its sums: float32, or int32 if they must be exact."""


def described(
    problem: Problem, weights: Array, settings: Settings, asked: str = "auto", quantisation: Quantisation | None = None
) -> Problem:
    """`weights` are [group, *taps, channel, out channel], and `asked` is the algorithm that the caller named."""
    if quantisation is not None:
        zero_point = quantisation.zero_point
        levels = Levels(
            has_wide_weights=weights.dtype != INT8,
            has_small_weights=has_small_pairs(weights),
            zero_point=zero_point.numpy().item() if zero_point.is_constant else None,
            needs_exact_sums=quantisation.result_type == INT32,
        )
        return replace(problem, levels=levels)
    problem = with_pattern(problem, weights, asked)
    if settings.precision == "fast" and problem.dtype == FLOAT32 and 0 < problem.depth <= MOST_SCALED_TERMS:
        return replace(problem, may_round=can_be_scaled(weights), has_constant_weights=is_known(weights))
    return problem
