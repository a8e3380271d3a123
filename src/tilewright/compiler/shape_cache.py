"""Gives the specs of some tensors before a run, with one inference for each class of sizes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.compiler.inference import Inference
from tilewright.compiler.program import Program
from tilewright.compiler.shape_arithmetic import holds_sizes, unless_settled
from tilewright.compiler.variables import Variables, classifier_of, with_exact_fallback
from tilewright.ops.operator import Spec
from tilewright.sizes.classes import SizeClass
from tilewright.sizes.program import SizeProgram, extract_program
from tilewright.sizes.size import Size, is_open, size_hint

_MOST_ENTRIES = 128


class _Entry(NamedTuple):
    size_class: SizeClass
    sizes: SizeProgram
    specs: list[Spec]
    open_axes: list[tuple[int, int, int]]
    """The number of a spec, an axis, and the slot of `sizes` that gives its size."""


class ShapeCache:
    """Keeps the specs of the `wanted` tensors. `shaping` is as for `Inference`, and `pinned` as for `Executable`."""

    def __init__(
        self, program: Program, wanted: Sequence[int], pinned: Collection[int], shaping: set[int] | None = None
    ) -> None:
        self._inputs = program.inputs
        self._wanted = wanted
        self._inference = Inference(program, shaping)
        self._classifier = classifier_of(program, pinned)
        self._entries: tuple[_Entry, ...] = ()
        """The newest entry is first. The tuple is replaced whole, so threads need no lock."""

    def specs(self, inputs: Sequence[np.ndarray]) -> list[Spec]:
        """The wanted tensors' specs. One has a value only if that is the same for all sizes that the guards admit."""
        size_class, values = self._classifier.classify(inputs)
        for entry in self._entries:
            if entry.size_class == size_class and (slots := entry.sizes.evaluate(values)) is not None:
                return _filled(entry, slots)
        entry = with_exact_fallback(self._infer, size_class, values)
        self._entries = (entry, *self._entries[: _MOST_ENTRIES - 1])
        return _filled(entry, entry.sizes.evaluate(values) or [])

    def _infer(self, variables: Variables) -> _Entry:
        known = self._inference.specs(dict(zip(self._inputs, variables.specs)))
        specs: list[Spec] = []
        open_sizes: dict[tuple[int, int], Size] = {}
        for number, tensor in enumerate(self._wanted):
            spec = unless_settled(known[tensor])
            specs.append(Spec(spec.dtype, tuple(map(size_hint, spec.shape)), None if holds_sizes(spec) else spec.value))
            for axis, size in enumerate(spec.shape):
                if isinstance(size, Size) and is_open(size):
                    open_sizes[number, axis] = size
        sizes, slots = extract_program(variables.trace, list(open_sizes.values()))
        return _Entry(variables.size_class, sizes, specs, [(*place, slot) for place, slot in zip(open_sizes, slots)])


def _filled(entry: _Entry, slots: Sequence[int]) -> list[Spec]:
    shapes = [list(spec.shape) for spec in entry.specs]
    for number, axis, slot in entry.open_axes:
        shapes[number][axis] = slots[slot]
    return [Spec(spec.dtype, tuple(shape), spec.value) for spec, shape in zip(entry.specs, shapes)]
