"""Facts about the values of constant weights. Each fact is found once, and stays with its constant."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from tilewright.runtime.array import Array
from tilewright.sizes.size import is_open

_Fact = TypeVar("_Fact")


def is_known(weights: Array) -> bool:
    """Whether the weights are the same in every run and every plan."""
    is_lasting = weights.is_constant and not weights.buffer.is_transient
    return is_lasting and not is_open(*weights.shape, *weights.strides, weights.offset)


def remembered(weights: Array, name: Hashable, find: Callable[[np.ndarray], _Fact]) -> _Fact:
    """What `find(values)` gives for known weights. It runs only the first time that the fact `name` is asked for."""
    key = (*weights[1:], name)
    facts = weights.buffer.facts
    if key not in facts:
        with np.errstate(all="ignore"):
            facts[key] = find(weights.numpy())
    fact: _Fact = facts[key]
    return fact


def first_choice(weights: Array, name: Hashable, choice: _Fact) -> _Fact:
    """The `choice` that was first made under this name for known weights, so that all plans share one packing."""
    if not is_known(weights):
        return choice
    first: _Fact = weights.buffer.facts.setdefault((*weights[1:], name), choice)
    return first
