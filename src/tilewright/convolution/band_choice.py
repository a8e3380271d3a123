"""Decides which depthwise and pointwise neighbours run as one band, by what that is estimated to save."""

from collections.abc import Sequence

from tilewright.convolution.algorithm import Algorithm, Cost
from tilewright.convolution.depthwise import Depthwise
from tilewright.convolution.integer_depthwise import IntegerDepthwise
from tilewright.convolution.pointwise import Pointwise
from tilewright.convolution.problem import Problem
from tilewright.jit import Target

POINTWISE_PAIR = (Pointwise, Pointwise)
SEPARABLE = (Depthwise, Pointwise)
EXPANDING = (Pointwise, Depthwise)
INVERTED_RESIDUAL = (Pointwise, Depthwise, Pointwise)

# A band passes over its weights once for about this many pixels.
_PIXELS_IN_PASS = 48


def band_length(layers: Sequence[Algorithm]) -> int:
    """How many layers, from the first on, to run as one band; or 0. Each layer must feed only the next."""
    savings = {length: saved_cycles(layers[:length]) for length in (2, 3) if can_be_band(layers[:length], length)}
    best = max(savings, key=savings.__getitem__, default=0)
    if not best or savings[best] <= 0:
        return 0
    # The second of two pointwise layers may save more as the start of a band of its own.
    if form_of(layers[:best]) == POINTWISE_PAIR and can_be_band(layers[1:3], 2):
        if form_of(layers[1:3]) == EXPANDING and saved_cycles(layers[1:3]) >= savings[best]:
            return 0
    return best


def form_of(layers: Sequence[Algorithm]) -> tuple[type[Algorithm], ...]:
    return tuple(Depthwise if isinstance(layer, Depthwise | IntegerDepthwise) else type(layer) for layer in layers)


def can_be_band(layers: Sequence[Algorithm], length: int) -> bool:
    """Whether there are `length` layers, and a kernel that runs them together."""
    if len(layers) != length or not all(layer.problem.flops for layer in layers):
        return False
    if any(isinstance(layer, Pointwise) and not layer.is_matrix for layer in layers):
        return False
    if form_of(layers) in (EXPANDING, INVERTED_RESIDUAL):
        return layers[0].problem.window.rank == 2
    return form_of(layers) in (POINTWISE_PAIR, SEPARABLE)


def saved_cycles(layers: Sequence[Algorithm]) -> float:
    """The cycles that a band saves: its inner maps stay in L2, and its arithmetic hides the outer maps' traffic."""
    target = layers[0].target
    costs = [layer.cost() for layer in layers]
    arithmetic = sum(cost.arithmetic_cycles for cost in costs)
    weight_bytes = sum(cost.weight_bytes for cost in costs)
    first = layers[0].problem
    spills = [_spilled_bytes(first, first.input_bytes, target)]
    spills += [_spilled_bytes(layer.problem, layer.problem.output_bytes, target) for layer in layers]
    # Alone, a depthwise layer has too little arithmetic to hide the traffic of its own input and result.
    apart = sum(cost._replace(data_bytes=sum(spills[n : n + 2])).cycles for n, cost in enumerate(costs))
    ends = spills[0] + spills[-1]

    passes = layers[-1].problem.pixels // _PIXELS_IN_PASS
    read_again = passes * weight_bytes if weight_bytes > target.l2_bytes // 2 else 0
    together = Cost(target, arithmetic * (1 + target.timings.band_overhead), weight_bytes, ends + read_again)
    return apart - together.cycles if any(spills) else 0


def _spilled_bytes(problem: Problem, map_bytes: int, target: Target) -> int:
    """The part of a layer's map that leaves L2 before the next layer reads it.

    The maps on either side push out a result of well under L2 too. Floats take long enough to hide that, but bytes do
    not: banding their maps from 400 KB on made MobileNetV2 4% faster, with 1 MiB of L2.
    """
    room = target.l2_bytes // 4 if problem.quantisation else target.l2_bytes
    return max(map_bytes - room, 0)
