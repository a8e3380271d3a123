"""Draws noise from a SplitMix64 generator (Steele, Lea and Flood, 2014), whose nth number needs none of the others."""

import math
from typing import Literal

import numpy as np

from tilewright.jit import INT64, Builder, Value
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import share

UINT64 = np.dtype(np.uint64)
_STEP = 0x9E3779B97F4A7C15
# A normal draw takes two numbers. A uniform one leaves its second unused.
_NUMBERS_FOR_A_DRAW = 2


def advance_generator(k: Builder) -> None:
    """Move the `generator` past the numbers of so many `draws`."""
    generator = k.tensor("generator", UINT64, 0)
    draws = k.size("draws")
    generator.store(value=generator.load() + (draws * _NUMBERS_FOR_A_DRAW).astype(UINT64) * _STEP)


def noise(k: Builder, dtype: np.dtype, distribution: Literal["normal", "uniform"]) -> None:
    """out[i] = offset + scale * the ith draw. The generator is left as it is. A task takes `each` elements."""
    generator = k.tensor("generator", UINT64, 0).load()
    out = k.tensor("out", dtype, 1)
    offset = k.tensor("offset", dtype, 0).load()
    scale = k.tensor("scale", dtype, 0).load()
    each = k.size("each")
    lanes = k.target.lanes(dtype)
    m = VectorMath(k)
    first, stop = share(k, k.task, each, out.shape[0])
    with k.loop(first, stop, lanes) as start:
        numbers = (k.lane_numbers(lanes).astype(INT64) + start) * _NUMBERS_FOR_A_DRAW
        states = generator + numbers.astype(UINT64) * _STEP
        draw = _uniform(states, dtype)
        if distribution == "normal":
            # The Box-Muller transform. The logarithm's argument is above 0.
            draw = m.sqrt(m.log(1 - draw) * -2) * m.cos(_uniform(states + _STEP, dtype) * (2 * math.pi))
        out.store(start, value=draw * scale + offset, count=stop - start)


def _uniform(state: Value, dtype: np.dtype) -> Value:
    """The number of a state, from 0 up to 1, with as many random bits as `dtype` holds."""
    bits = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits = bits ^ (bits >> 31)
    digits = np.finfo(dtype).nmant + 1
    return (bits >> (64 - digits)).astype(np.dtype(f"i{dtype.itemsize}")).astype(dtype) * 2.0**-digits
