"""Adds to a problem what its arrays and the settings tell the selector."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.convolution.problem import Levels, Problem, has_large_pixels
from tilewright.convolution.pruned.weights import with_sparsity
from tilewright.jit import FLOAT32, INT8, Target
from tilewright.jit.products import may_saturate
from tilewright.kernels.products.guarded_sums import Guard
from tilewright.kernels.products.int16 import MOST_SCALED_TERMS
from tilewright.routines.weight_facts import can_be_scaled, is_known, large_pair_share
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Settings
from tilewright.sizes.size import is_open

# A step of a wide panel has 128 pairs. With more than this share of large ones, an eighth of the steps is widened.
_FEW_LARGE_PAIRS = 1e-3


class Quantisation(NamedTuple):
    """What a quantised convolution or MatMul needs beyond the arguments of the float op."""

    zero_point: Array
    result_type: np.dtype
    """The type of the sums: float32 or int32."""
    needs_exact_sums: bool


def described(
    problem: Problem, weights: Array, settings: Settings, asked: str = "auto", quantisation: Quantisation | None = None
) -> Problem:
    """The problem with the facts about its weights [group, *taps, channel, out channel], for the algorithm `asked`."""
    if is_open(problem.depth, problem.out_channels):
        problem = replace(
            problem, has_open_depth=is_open(problem.depth), has_open_out_channels=is_open(problem.out_channels)
        )
    if quantisation is not None:
        zero_point = quantisation.zero_point.numpy().item() if quantisation.zero_point.is_constant else None
        levels = Levels(
            has_wide_weights=weights.dtype != INT8,
            guard=_guard(problem, weights, zero_point, settings.target),
            zero_point=zero_point,
            needs_exact_sums=quantisation.needs_exact_sums,
        )
        return replace(problem, levels=levels)
    problem = replace(with_sparsity(problem, weights, asked), has_constant_weights=is_known(weights))
    if settings.precision == "fast" and problem.dtype == FLOAT32 and 0 < problem.depth <= MOST_SCALED_TERMS:
        return replace(problem, may_round=can_be_scaled(weights))
    return problem


def _guard(problem: Problem, weights: Array, zero_point: int | None, target: Target) -> Guard:
    if weights.dtype != INT8 or not weights.size or not may_saturate(target):
        return Guard.PIXELS
    share = large_pair_share(weights)
    if share == 0:
        return Guard.NONE
    # The table numbers the steps of one matrix, from the start of a panel.
    is_one_matrix = weights.shape[0] == 1 and problem.depth == problem.channels
    if is_one_matrix and has_large_pixels(zero_point) and share < _FEW_LARGE_PAIRS:
        return Guard.WEIGHTS
    return Guard.PIXELS
