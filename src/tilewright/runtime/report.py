"""Gathers the figures that `explain` shows for each step. Only a plan that is made for `explain` has them."""

import math

from tilewright.runtime.array import Array, Buffer
from tilewright.runtime.step import Step
from tilewright.sizes.size import size_hint


class Report:
    def __init__(self) -> None:
        self._writers: dict[int, list[Step]] = {}
        """For each of the graph's tensors, the steps that fill it."""
        self._counted: dict[tuple[int, Buffer], int] = {}

    def add_step(self, step: Step) -> None:
        for tensor in step.writes:
            self._writers[tensor] = [step]

    def add_view(self, view: Step) -> None:
        """Credit the results of a step that did no work, and so is not listed, to the steps that wrote its inputs."""
        writers = {id(step): step for tensor in view.reads for step in self._writers.get(tensor, ())}
        for step in writers.values():
            step.writes += view.writes
        self._writers.update(dict.fromkeys(view.writes, list(writers.values())))

    def add_traffic(self, step: Step, array: Array) -> None:
        # Broadcasts, windows and several calls see the same bytes again, so the buffer's size is the limit.
        key = (id(step), array.buffer)
        size = math.prod(map(size_hint, array.shape)) * array.dtype.itemsize
        before = self._counted.get(key, 0)
        self._counted[key] = min(size_hint(array.buffer.size), before + size)
        step.bytes_moved += self._counted[key] - before
