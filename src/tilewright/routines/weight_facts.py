"""What the values of constant weights allow. Each fact is found once, and stays with its constant."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar

import numpy as np

from tilewright.jit.products import LARGEST_SAFE_WEIGHT_PAIR
from tilewright.kernels.products.guarded_sums import STEPS_IN_PART
from tilewright.kernels.products.int16 import MOST_SCALED_TERMS
from tilewright.runtime.array import Array
from tilewright.sizes.size import is_open

_Fact = TypeVar("_Fact")

# The longest filter of a layer lies in this range, or the layer stays in float32. Filters that `pack_scaled` finds too
# small to keep are then under 1e-8 of the longest.
_LEAST_LENGTH = 1e-12
_MOST_LENGTH = 1e12
# A filter this much shorter than the longest is noise, and says nothing about the input's channels.
_NEGLIGIBLE = 1e-8
# Keeps a balanced pixel's squared length inside float32, where the input is not itself tiny.
_LEAST_BALANCE = 2.0**-30


def is_known(weights: Array) -> bool:
    """Whether the weights are the same in every run and every plan."""
    is_lasting = weights.is_constant and not weights.buffer.is_transient
    return is_lasting and not is_open(*weights.shape, *weights.strides, weights.offset)


def large_pair_share(weights: Array) -> float:
    """The share of the neighbouring pairs of int8 weights [group, ..., channel, column] that could saturate.

    It is 0 only if no two of the weights could, wherever they lie, and it is 1 for weights that are not known.
    """

    def find(values: np.ndarray) -> float:
        if max(-int(values.min(initial=0)), int(values.max(initial=0))) <= LARGEST_SAFE_WEIGHT_PAIR // 2:
            return 0.0
        pairs = _large_pairs(values.reshape(len(values), -1, values.shape[-1]))
        return max(int(np.count_nonzero(pairs)), 1) / pairs.size

    return _remembered(weights, "large pairs", find) if is_known(weights) else 1.0


def large_weight_steps(weights: Array, width: int) -> Array:
    """For known weights of one group, the table that `GuardedSums` reads: [panel, part], with a bit for each step."""

    def find(values: np.ndarray) -> Array:
        pairs = _large_pairs(values.reshape(1, -1, values.shape[-1]))[0]
        pairs_in_part = 2 * STEPS_IN_PART
        count, columns = pairs.shape
        pairs = np.pad(pairs, ((0, -count % pairs_in_part), (0, -columns % width)))
        steps = pairs.reshape(-1, 2, pairs.shape[1] // width, width).any(axis=(1, 3))
        return Array.of(np.ascontiguousarray(np.packbits(steps.T, axis=1, bitorder="little")).view(np.int64))

    return _remembered(weights, ("large steps", width), find)


def _large_pairs(values: np.ndarray) -> np.ndarray:
    """[group, pair, column], from [group, depth, column]. A weight that has no neighbour is safe."""
    firsts = values[:, ::2]
    seconds = values[:, 1::2]
    sums = firsts.astype(np.int16)
    sums[:, : seconds.shape[1]] += seconds
    return np.abs(sums, out=sums) > LARGEST_SAFE_WEIGHT_PAIR


def can_be_scaled(weights: Array) -> bool:
    """Whether floats [group, ..., channel, column] suit int16. Those of a run are tested in the run."""

    def find(values: np.ndarray) -> bool:
        return bool(_LEAST_LENGTH <= _filter_lengths(values).max(initial=0) <= _MOST_LENGTH)

    return not is_known(weights) or _remembered(weights, "can be scaled", find)


def balance_of(weights: Array, repeats: int) -> Array:
    """Factors [group, repeats * channels] that even out the input channels of weights[group, ..., channel, column].

    A pixel's channels share one step, so a channel of small numbers and large weights would lose its digits. Dividing
    each channel's weights by their length, and multiplying its pixels by that, leaves the products as they were, and
    makes the rounding error independent of how the model happens to scale its channels.
    """
    groups = weights.shape[0]
    channels = weights.shape[-2]
    if not is_known(weights):
        return _ones().restrided((groups, repeats * channels), (0, 1))
    return _remembered(weights, ("balance", repeats), lambda values: Array.of(np.tile(_balance(values), repeats)))


@cache
def _ones() -> Array:
    return Array.of(np.ones(MOST_SCALED_TERMS, np.float32))


def _balance(values: np.ndarray) -> np.ndarray:
    lengths = _filter_lengths(values)
    # Each filter has its own step, so a long one has no more say than a short one.
    counts = lengths > _NEGLIGIBLE * lengths.max(initial=0)
    importance = np.divide(1.0, lengths**2, out=np.zeros_like(lengths), where=counts)
    taps = list(range(3, values.ndim))
    axes = [0, *taps, 1, 2]
    squares = np.einsum(values, axes, values, axes, importance, [0, 2], [0, 1], dtype=np.float64)
    largest = squares.max(axis=1, keepdims=True, initial=np.finfo(np.float64).tiny)
    return np.maximum(np.sqrt(squares / largest), _LEAST_BALANCE).astype(np.float32)


def _filter_lengths(values: np.ndarray) -> np.ndarray:
    """[group, column]"""
    axes = list(range(values.ndim))
    return np.sqrt(np.einsum(values, axes, values, axes, [0, axes[-1]], dtype=np.float64))


def _remembered(weights: Array, name: Hashable, find: Callable[[np.ndarray], _Fact]) -> _Fact:
    key = (weights.dtype, weights.shape, weights.strides, weights.offset, name)
    facts = weights.buffer.facts
    if key not in facts:
        with np.errstate(all="ignore"):
            facts[key] = find(weights.numpy())
    fact: _Fact = facts[key]
    return fact
