"""Finds the entries that two sorted patterns share."""

from functools import reduce
from operator import or_

from tilewright.jit import INT64, Builder, Value
from tilewright.kernels.loops import share

CHUNKS_AT_ONCE = 4
"""A step of a merge waits for the step before it, so a task takes turns among this many merges."""


def merge_keys(k: Builder) -> None:
    """places[j] = where keys[j] first lies in `wanted`, or the length of `wanted` if it is not there.

    Both are sorted. The keys are cut into pieces of `chunk`, and none of piece i lies before `starts[i]` in `wanted`.
    """
    wanted = k.tensor("wanted", INT64, 1)
    keys = k.tensor("keys", INT64, 1)
    starts = k.tensor("starts", INT64, 1)
    places = k.tensor("places", INT64, 1)
    chunk = k.size("chunk")
    missing = k.index(wanted.shape[0])
    numbers = [k.task * CHUNKS_AT_ONCE + offset for offset in range(CHUNKS_AT_ONCE)]
    spans = [share(k, number, chunk, keys.shape[0]) for number in numbers]
    places_in_wanted = [k.variable(starts.load(number)) for number in numbers]
    positions = [k.variable(first) for first, _ in spans]
    stops = [stop for _, stop in spans]
    merges = range(CHUNKS_AT_ONCE)

    def has_ended(merge: int) -> Value:
        return (positions[merge].value >= stops[merge]) | (places_in_wanted[merge].value >= missing)

    def step(merge: int) -> None:
        """A branch on the side to advance could not be predicted, so each step stores, and a later one may again."""
        place = places_in_wanted[merge]
        position = positions[merge]
        candidate = wanted.load(place.value)
        key = keys.load(position.value)
        places.store(position.value, value=k.select(candidate.equals(key), place.value, missing))
        place.value += (candidate < key).astype(INT64)
        position.value += (candidate >= key).astype(INT64)

    with k.repeat() as leave_if:
        leave_if(reduce(or_, map(has_ended, merges)))
        for merge in merges:
            step(merge)
    for merge in merges:
        with k.repeat() as leave_if:
            leave_if(has_ended(merge))
            step(merge)
        with k.loop(positions[merge].value, stops[merge]) as rest:
            places.store(rest, value=missing)
