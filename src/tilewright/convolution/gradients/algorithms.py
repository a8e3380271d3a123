"""The selector's tables for the weights' gradient."""

from collections.abc import Callable
from functools import partial

from tilewright.convolution.algorithm import Algorithm
from tilewright.convolution.gradients.depthwise import DepthwiseGradient
from tilewright.convolution.gradients.direct import DirectGradient, SwappedGradient
from tilewright.convolution.gradients.stem import StemGradient
from tilewright.convolution.gradients.winograd import WinogradGradient
from tilewright.convolution.problem import Problem
from tilewright.jit import Target

GRADIENT_ALGORITHMS: dict[str, Callable[[Problem, Target], Algorithm]] = {
    "direct": DirectGradient,
    "depthwise": DepthwiseGradient,
    "winograd2": partial(WinogradGradient, outputs=2),
    "winograd4": partial(WinogradGradient, outputs=4),
    "winograd6": partial(WinogradGradient, outputs=6),
}
OTHER_GRADIENT_FORMS: dict[str, dict[str, Callable[[Problem, Target], Algorithm]]] = {
    "direct": {"filters along the vector": SwappedGradient, "few channels": StemGradient},
}
