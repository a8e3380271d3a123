"""Works out each tensor's type and shape, and the values of shape arithmetic, from those of the inputs."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.errors import Error, OutOfMemoryError, UnsupportedError, out_of_memory
from tilewright.ops.operator import Operator, Spec

MAX_RANK = 32
# Views and empty tensors take no memory, so nothing else would keep their sizes inside 64 bits.
_MAX_EXTENT = 1 << 40
MOST_ELEMENTS = 1 << 27
"""The largest value that is ever computed in advance. Weights get this large, but a tiny file could ask for more."""
# A value that no shape depends on is left to the kernels beyond this size, so that plans stay small.
_FEW_ELEMENTS = 1 << 14
SMALL_ELEMENTS = 16
"""Values up to this size, such as shapes and pads, are compared by their content."""
MOST_BYTES = 1 << 30
"""The total of the values that one plan computes in advance. Folding gets this, and more for larger weights."""


def shaping_tensors(program: Program) -> set[int]:
    """The tensors whose values some shape depends on."""
    tensors: set[int] = set()
    for node in reversed(program.nodes):
        if is_foldable(node.operator) and not tensors.isdisjoint(node.outputs) or node.operator.is_dynamic:
            tensors.update(node.reads)
        tensors.update(node.value_reads)
    return tensors


class Inference:
    """Infers a program's specs for one set of inputs after another.

    Networks repeat their layers, and so their shape arithmetic. Specs are numbered by their content, and a node that
    meets the same numbers as an earlier one of its kind takes that one's results.
    """

    def __init__(self, program: Program, shaping: set[int] | None = None) -> None:
        shaping = shaping_tensors(program) if shaping is None else shaping
        self._constants = {tensor: Spec.of(value) for tensor, value in program.constants.items()}
        self._forms: dict[Hashable, int] = {}
        self._numbers: dict[int | None, int] = {x: _number(self._forms, spec) for x, spec in self._constants.items()}
        kinds: dict[Hashable, int] = {}
        self._steps = []
        for node in program.nodes:
            most = MOST_ELEMENTS if node.operator.is_dynamic or not shaping.isdisjoint(node.outputs) else _FEW_ELEMENTS
            self._steps.append((node, kinds.setdefault((node.signature, most), len(kinds)), most))

    def specs(self, inputs: Mapping[int, Spec]) -> dict[int, Spec]:
        """The specs of all tensors."""
        specs, forms = {**self._constants, **inputs}, dict(self._forms)
        numbers = self._numbers | {tensor: _number(forms, spec) for tensor, spec in inputs.items()}
        seen: dict[Hashable, tuple[list[Spec], list[int]]] = {}
        room = MOST_BYTES
        for node, kind, most in self._steps:
            key = (kind, *map(numbers.get, node.inputs))
            if (found := seen.get(key)) is None:
                results = infer_node(node, specs, most)
                if results[0].value is not None and (room := room - value_bytes(results)) < 0:
                    raise UnsupportedError(f"{node}: the shape arithmetic takes over {MOST_BYTES >> 30} GiB in all.")
                found = results, [_number(forms, result) for result in results]
                # A large value's number stands only for its shape, so nothing that was read from one is reused.
                read = node.value_reads if results[0].value is None else node.reads
                if all(numbers[tensor] >= 0 for tensor in read):
                    seen[key] = found
            for tensor, spec, number in zip(node.outputs, *found):
                specs[tensor], numbers[tensor] = spec, number
        return specs


def _number(forms: dict[Hashable, int], spec: Spec) -> int:
    """The same for equal specs. It is negative for a large value, whose content it ignores."""
    dtype, shape, value = spec
    if value is not None and value.size > SMALL_ELEMENTS:
        return ~forms.setdefault((dtype, shape), len(forms))
    return forms.setdefault((dtype, shape, None if value is None else value.tobytes()), len(forms))


def infer_node(node: Node, specs: Mapping[int, Spec], most_elements: int) -> list[Spec]:
    """The specs of a node's outputs. They have values if the inputs do, unless they would exceed `most_elements`."""
    operator, inputs = node.operator, [None if tensor is None else specs[tensor] for tensor in node.inputs]
    try:
        unknown = [number for number, x in enumerate(inputs) if x is not None and x.value is None]
        for number in operator.value_inputs:
            if number in unknown:
                raise UnsupportedError(f"input {number} sets a shape, so it cannot depend on the data.")
        results = as_list(operator.infer(*inputs))
        for _, shape, _ in results:
            if len(shape) > MAX_RANK:
                raise UnsupportedError(f"its result has more than {MAX_RANK} axes.")
            if (math.prod(shape) or math.prod(filter(None, shape))) > _MAX_EXTENT:
                raise OutOfMemoryError(f"its result of shape {shape} is larger than any memory.")
        if not unknown and is_foldable(operator):
            if all(math.prod(size or 1 for size in result.shape) <= most_elements for result in results):
                with np.errstate(all="ignore"):
                    values = as_list(operator.evaluate(*(x and x.value for x in inputs)))
                return [Spec.of(np.asarray(value)) for value in values]
        return results
    except Error as error:
        raise type(error)(f"{node}: {error}") from None
    except MemoryError as error:
        raise out_of_memory(node, error) from None


def value_bytes(specs: Iterable[Spec]) -> int:
    return sum(spec.value.nbytes for spec in specs if spec.value is not None)


def is_foldable(operator: Operator) -> bool:
    return hasattr(operator, "evaluate") and not operator.is_random


def as_list(result: Any) -> list[Any]:
    return result if type(result) is list else [result]
