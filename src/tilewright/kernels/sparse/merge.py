"""Finds the entries that two sorted patterns share."""

from tilewright.jit import INT64, Builder
from tilewright.kernels.loops import share


def merge_keys(k: Builder) -> None:
    """places[j] = where keys[j] first lies in `wanted`, or the length of `wanted` if it is not there.

    Both are sorted. A task takes a `chunk` of the keys, and none of those lies before `starts[task]` in `wanted`.
    """
    wanted = k.tensor("wanted", INT64, 1)
    keys = k.tensor("keys", INT64, 1)
    starts = k.tensor("starts", INT64, 1)
    places = k.tensor("places", INT64, 1)
    chunk = k.size("chunk")
    missing = k.index(wanted.shape[0])
    first, stop = share(k, k.task, chunk, keys.shape[0])
    place = k.variable(starts.load(k.task))
    position = k.variable(first)
    # A branch on which side to advance could not be predicted, so each step stores, and a later one may store again.
    with k.repeat() as leave_if:
        leave_if((position.value >= stop) | (place.value >= missing))
        candidate = wanted.load(place.value)
        key = keys.load(position.value)
        places.store(position.value, value=k.select(candidate.equals(key), place.value, missing))
        place.value += (candidate < key).astype(INT64)
        position.value += (candidate >= key).astype(INT64)
    with k.loop(position.value, stop) as rest:
        places.store(rest, value=missing)
