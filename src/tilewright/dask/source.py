"""Gives each tile its pixels: read afresh if the array is in storage, and else from the chunks that Dask computes."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.utils import key_split

Box = Sequence[range]

# Dask's names for the steps that cost less to repeat than to keep.
_CHEAP = {"array", "from-zarr", "getitem", "transpose", "astype", "add", "sub", "mul", "truediv", "clip"}


class Source:
    """Makes the tasks that fetch tiles from an array.

    Neighbouring tiles overlap. If they shared chunks, a whole band of the image would have to wait in memory.
    """

    def __init__(self, array: da.Array) -> None:
        self._array = array
        self._key = f"stored-{array.name}"
        self._edges = [[0, *itertools.accumulate(sizes)] for sizes in array.chunks]
        self._is_stored = _is_stored(array)
        self.nodes = {self._key: DataNode(self._key, _Stored(array))} if self._is_stored else {}
        """What the tasks need in their graph, besides the `dependencies`."""
        self.dependencies: list[Any] = [] if self._is_stored else [array]

    def task(self, box: Box) -> Task:
        """A task to nest in another. It gives the pixels in `box`, and zeros for any past the array's end."""
        if self._is_stored:
            return Task(None, _read, TaskRef(self._key), box)
        spans = [
            range(bisect_right(edges, side.start) - 1, min(bisect_left(edges, side.stop), len(edges) - 1))
            for edges, side in zip(self._edges, box)
        ]
        indices = list(itertools.product(*spans))
        corners = [[edges[number] for edges, number in zip(self._edges, index)] for index in indices]
        chunks = List(*(TaskRef((self._array.name, *index)) for index in indices))
        return Task(None, _assemble, chunks, corners, box, self._array.dtype)


@dataclass(frozen=True, eq=False)
class _Stored:
    """Hides a Dask array from the scheduler, so that a task can compute a part of it alone."""

    array: da.Array


def _is_stored(array: da.Array) -> bool:
    """Whether the array is read from Zarr, HDF5 or the like, and at most rearranged and scaled."""
    needs = array.dask.dependencies
    stores = {name for name in needs if name.startswith("original-")}
    # A step with no inputs holds its data: a small constant, or else chunks that were persisted.
    return bool(stores) and all(
        key_split(name) in (_CHEAP if needs[name] else {"array"}) for name in needs.keys() - stores
    )


def _read(stored: _Stored, box: Box) -> np.ndarray:
    part = stored.array[tuple(slice(side.start, side.stop) for side in box)]
    return _assemble([part.compute(scheduler=dask.get)], [[side.start for side in box]], box, part.dtype)


def _assemble(chunks: Sequence[Any], corners: Sequence[Sequence[int]], box: Box, dtype: np.dtype) -> np.ndarray:
    pixels = np.zeros([len(side) for side in box], dtype)
    for chunk, corner in zip(chunks, corners):
        into = []
        out_of = []
        for side, first, size in zip(box, corner, chunk.shape):
            start = max(side.start, first)
            stop = min(side.stop, first + size)
            into.append(slice(start - side.start, stop - side.start))
            out_of.append(slice(start - first, stop - first))
        pixels[tuple(into)] = chunk[tuple(out_of)]
    return pixels
