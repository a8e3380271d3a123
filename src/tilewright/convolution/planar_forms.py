"""The forms of `direct`, `pointwise` and `depthwise` that work on planes, and so save an NCX layer its two reorders.

Each adds its terms in the order of the algorithm that it stands in for. So an input's layout never shows in the bits
of a result.
"""

from tilewright.convolution.algorithm import Algorithm, NotApplicable
from tilewright.convolution.planar import PlanarProduct
from tilewright.convolution.planes.direct import DirectByPixels
from tilewright.convolution.problem import Problem
from tilewright.jit import Target
from tilewright.routines.matmul import depth_block


def direct_by_patches(problem: Problem, target: Target) -> Algorithm:
    return PlanarProduct(problem, target, problem.channels, taps_first=True)


def direct_by_pixels(problem: Problem, target: Target) -> Algorithm:
    return DirectByPixels(problem, target, is_layout=True)


def pointwise_by_patches(problem: Problem, target: Target) -> Algorithm:
    if problem.groups == 1 and problem.window.is_pointwise:
        return PlanarProduct(problem, target, depth_block(target, problem.number_format, problem.channels))
    return direct_by_patches(problem, target)


def depthwise_by_pixels(problem: Problem, target: Target) -> Algorithm:
    if problem.channels != 1:
        raise NotApplicable("it needs one input channel in each group")
    return direct_by_pixels(problem, target)
