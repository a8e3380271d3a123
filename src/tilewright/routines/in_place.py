"""Finds where a result can be written over one of its inputs."""

from collections.abc import Sequence

from tilewright.runtime.array import ARENA, Array


def overwrite_spent_input(out: Array, inputs: Sequence[Array], others: Sequence[Array] = ()) -> None:
    """Let `out` take the place of an input that it matches element by element: those lines are already in the cache.

    The arena allows it only if nothing reads that input later. `others` are the inputs that are not read element by
    element, and so must not be overwritten.
    """
    for x in inputs:
        if x.buffer.base != ARENA or not x.has_layout_of(out):
            continue
        is_read_otherwise = any(y.buffer is x.buffer and not y.is_same(x) for y in inputs)
        if not is_read_otherwise and all(y.buffer is not x.buffer for y in others):
            out.buffer.replaces = x.buffer
            return
