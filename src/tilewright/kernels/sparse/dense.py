"""Finds where a sparse tensor's entries lie in its dense form, and adds them up there."""

import numpy as np

from tilewright.jit import INT64, Builder
from tilewright.kernels.loops import flat_index
from tilewright.kernels.sparse.entries import Entries, Source


def locate_entries(k: Builder, source: Source) -> None:
    """out[i] = the row-major position of entry i."""
    entries = Entries(k, source)
    out = k.tensor("out", INT64, 1)
    with entries.each() as (position, fields):
        out.store(position, value=flat_index(fields, entries.sizes))


def add_entries(k: Builder, source: Source, dtype: np.dtype) -> None:
    """Add each entry's value to the element of `out` at its row-major position."""
    entries = Entries(k, source)
    values = k.tensor("values", dtype, 1)
    out = k.tensor("out", dtype, 1)
    with entries.each() as (position, fields):
        place = flat_index(fields, entries.sizes)
        out.store(place, value=out.load(place) + values.load(position))
