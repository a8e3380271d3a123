"""Works out each tensor's type and shape, and the values of shape arithmetic, from those of the inputs."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.compiler.shape_arithmetic import fold_sizes, holds_sizes, pinned, unless_settled, with_whole_numbers
from tilewright.errors import Error, OutOfMemoryError, UnsupportedError, out_of_memory
from tilewright.ops.operator import Operator, Spec, as_list
from tilewright.sizes.size import key_of, settled
from tilewright.support.arrays import MAX_RANK

# Views and empty tensors take no memory, so nothing else would keep their sizes inside 64 bits.
_MAX_EXTENT = 1 << 40
MOST_ELEMENTS = 1 << 27
"""The largest value that is ever computed in advance. Weights get this large, but a tiny file could ask for more."""
FEW_ELEMENTS = 1 << 14
"""A value that no shape depends on is left to the kernels beyond this size, so that plans stay small."""
SMALL_ELEMENTS = 16
"""Values up to this size, such as shapes and pads, are compared by their content."""
MOST_BYTES = 1 << 30
"""The most bytes that one plan computes in advance. Constant folding may use this, and more for larger weights."""


def shaping_tensors(program: Program, outputs: Iterable[int] = ()) -> set[int]:
    """The tensors whose values some shape depends on. The values of `outputs` set shapes elsewhere."""
    tensors = set(outputs)
    for node in reversed(program.nodes):
        if is_foldable(node.operator) and not tensors.isdisjoint(node.outputs) or node.operator.is_dynamic:
            tensors.update(node.reads)
        tensors.update(node.value_reads)
    return tensors


class ValueBudget:
    """Bounds the values that one inference computes in advance."""

    def __init__(self) -> None:
        self._bytes_left = MOST_BYTES

    def spend(self, node: Node, results: Iterable[Spec]) -> None:
        self._bytes_left -= value_bytes(results)
        if self._bytes_left < 0:
            raise UnsupportedError(f"{node}: the shape arithmetic takes over {MOST_BYTES >> 30} GiB in all.")


class Inference:
    """Infers a program's specs for one set of inputs after another.

    Networks repeat their layers, and so their shape arithmetic. So equal specs get equal numbers, and a node reuses
    the results of an earlier node with the same signature and the same numbers for its inputs.

    `shaping` holds the tensors whose values must be computed, by default the `shaping_tensors`.
    """

    def __init__(self, program: Program, shaping: set[int] | None = None) -> None:
        shaping = shaping_tensors(program) if shaping is None else shaping
        self._constants = {tensor: Spec.of(value) for tensor, value in program.constants.items()}
        self._numbering: dict[Hashable, int] = {}
        self._numbers: dict[int | None, int] = {
            x: _number(self._numbering, spec) for x, spec in self._constants.items()
        }
        kinds: dict[Hashable, int] = {}
        self._steps = []
        for node in program.nodes:
            sets_shape = node.operator.is_dynamic or not shaping.isdisjoint(node.outputs)
            self._steps.append((node, kinds.setdefault((node.signature, sets_shape), len(kinds)), sets_shape))

    def specs(self, inputs: Mapping[int, Spec]) -> dict[int, Spec]:
        """The specs of all tensors."""
        specs = self._sweep(inputs)
        # A later op may have pinned the sizes that an earlier op computes with, so that the earlier op can be folded.
        return self._sweep(inputs) if any(_has_become_known(node, specs) for node, _, _ in self._steps) else specs

    def _sweep(self, inputs: Mapping[int, Spec]) -> dict[int, Spec]:
        specs = {**self._constants, **inputs}
        numbering = dict(self._numbering)
        numbers = self._numbers | {tensor: _number(numbering, spec) for tensor, spec in inputs.items()}
        seen: dict[Hashable, tuple[list[Spec], list[int]]] = {}
        room = ValueBudget()
        for node, kind, sets_shape in self._steps:
            key = (kind, *map(numbers.get, node.inputs))
            if (found := seen.get(key)) is None:
                results = infer_node(node, specs, MOST_ELEMENTS if sets_shape else FEW_ELEMENTS, sets_shape)
                room.spend(node, results)
                found = results, [_number(numbering, result) for result in results]
                # Large values of one shape share a number, so a result that depends on their elements is not reused.
                read = node.value_reads if results[0].value is None else node.reads
                if not any(_is_large(specs[tensor]) for tensor in read):
                    seen[key] = found
            for tensor, spec, number in zip(node.outputs, *found):
                specs[tensor] = spec
                numbers[tensor] = number
        return specs


def _has_become_known(node: Node, specs: Mapping[int, Spec]) -> bool:
    """Whether the node was left to the run only for sizes that have been pinned since."""
    if specs[node.outputs[0]].value is not None or any(specs[tensor].value is None for tensor in node.reads):
        return False
    with_sizes = [specs[tensor] for tensor in node.reads if holds_sizes(specs[tensor])]
    return bool(with_sizes) and not any(holds_sizes(unless_settled(x)) for x in with_sizes)


def _is_large(spec: Spec) -> bool:
    return spec.value is not None and spec.value.size > SMALL_ELEMENTS


def _number(numbering: dict[Hashable, int], spec: Spec) -> int:
    """A number that equal specs share. Large values count as equal if their types and shapes are."""
    content: Hashable = None
    if spec.value is not None:
        content = "large" if _is_large(spec) else _content(spec.value)
    return numbering.setdefault((spec.dtype, key_of(spec.shape), content), len(numbering))


def _content(value: np.ndarray) -> Hashable:
    if not value.dtype.hasobject:
        return value.tobytes()
    return tuple(key_of(item) if isinstance(item, tuple) else key_of([item]) for item in value.flat)


def infer_node(node: Node, specs: Mapping[int, Spec], most_elements: int, sets_shape: bool = False) -> list[Spec]:
    """The specs of a node's outputs. They have values if the inputs do, unless they would exceed `most_elements`.

    A result that follows from open sizes gets a value if that has an expression. Otherwise it is left to the run,
    or, if it `sets_shape`, the sizes are pinned.
    """
    try:
        inputs = [None if tensor is None else unless_settled(specs[tensor]) for tensor in node.inputs]
        return _infer(node.operator, inputs, most_elements, sets_shape)
    except Error as error:
        raise type(error)(f"{node}: {error}") from None
    except MemoryError as error:
        raise out_of_memory(node, error) from None


def _infer(operator: Operator, inputs: Sequence[Spec | None], most_elements: int, sets_shape: bool) -> list[Spec]:
    results = [_checked(x) for x in as_list(operator.infer(*as_seen_by(operator, inputs)))]
    if not is_foldable(operator) or any(x is not None and x.value is None for x in inputs):
        return results
    if any(map(holds_sizes, inputs)):
        inputs = [x and unless_settled(x) for x in inputs]
        if any(map(holds_sizes, inputs)):
            folded = fold_sizes(operator, inputs, results, with_floats=sets_shape)
            if folded is not None or not sets_shape:
                return folded or results
        return _infer(operator, [x and pinned(x) for x in inputs], most_elements, sets_shape)
    if any(math.prod(size or 1 for size in result.shape) > most_elements for result in results):
        return results
    with np.errstate(all="ignore"):
        values = as_list(operator.evaluate(*(x and np.asarray(x.value) for x in inputs)))
    return [Spec.of(np.asarray(value)) for value in values]


def as_seen_by(operator: Operator, inputs: Sequence[Spec | None]) -> list[Spec | None]:
    """The specs to give an operator's `infer`. Only the values of its `size_inputs` may hold open sizes."""
    seen = list(inputs)
    for number, x in enumerate(inputs):
        if x is None:
            continue
        if number not in operator.value_inputs:
            seen[number] = x._replace(value=None) if holds_sizes(x) else x
        elif x.value is None:
            raise UnsupportedError(
                f"input {number} sets a shape, so it cannot depend on the data. Give it as a constant."
            )
        else:
            seen[number] = with_whole_numbers(x) if number in operator.size_inputs else pinned(x)
    return seen


def _checked(result: Spec) -> Spec:
    shape = tuple(map(settled, result.shape))
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"its result has more than {MAX_RANK} axes.")
    if math.prod([size or 1 for size in shape]) > _MAX_EXTENT:
        raise OutOfMemoryError(f"its result of shape {shape} is larger than any memory.")
    return Spec(result.dtype, shape, result.value)


def value_bytes(specs: Iterable[Spec]) -> int:
    return sum(spec.value.nbytes for spec in specs if spec.value is not None)


def is_foldable(operator: Operator) -> bool:
    """Whether the operator's results can be computed in advance, once the values of its inputs are known."""
    return hasattr(operator, "evaluate") and not operator.is_random
