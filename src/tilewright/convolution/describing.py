"""Adds to a problem what its arrays and the settings tell the selector."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.weights import with_sparsity
from tilewright.routines.formats import formats_for
from tilewright.routines.formats.base import InputQuantisation, Product
from tilewright.routines.weight_facts import is_known
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Settings
from tilewright.sizes.size import is_open


class IntegerParameters(NamedTuple):
    """What a quantised convolution or MatMul needs beyond the arguments of the float op."""

    zero_point: Array
    result_type: np.dtype
    """The type of the sums: float32 or int32."""
    needs_exact_sums: bool


def described(
    problem: Problem, weights: Array, settings: Settings, asked: str = "auto", integers: IntegerParameters | None = None
) -> Problem:
    """The problem with the facts about its weights [group, *taps, channel, out channel], for the algorithm `asked`."""
    if is_open(problem.depth, problem.out_channels):
        problem = replace(
            problem, has_open_depth=is_open(problem.depth), has_open_out_channels=is_open(problem.out_channels)
        )
    if integers is None:
        problem = replace(with_sparsity(problem, weights, asked), has_constant_weights=is_known(weights))
    else:
        zero_point = integers.zero_point.numpy().item() if integers.zero_point.is_constant else None
        problem = replace(problem, quantisation=InputQuantisation(zero_point, integers.needs_exact_sums))
    needs_any_depth = problem.is_matmul and problem.has_open_depth
    product = Product(problem.dtype, weights, problem.depth, problem.quantisation, settings, needs_any_depth)
    offered = formats_for(product)
    return replace(problem, offered_formats=offered) if offered else problem
