"""Matches the caller's tensors to a partition's ports, and finds the ports that may share memory."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.compiler.fusion import Fusion
from tilewright.compiler.program import Program
from tilewright.errors import InvalidArgumentError
from tilewright.logical_tensor import LayoutType, LogicalTensor, Property
from tilewright.ops.elementwise import Elementwise
from tilewright.support.internals import address_of

# An exact answer on overlap can take exponential time. Slices of one array take a few steps.
_MOST_OVERLAP_STEPS = 100_000


def by_id(items: Any, kind: type, ports: Collection[int], side: str) -> dict[int, Any]:
    """The `items`, tensors or logical tensors, in their own order: one for each port.

    An input may be listed twice, since an op may read it twice.
    """
    if not isinstance(items, list | tuple):
        raise InvalidArgumentError(f"The {side}s must be a list of {kind.__name__}s, not a {type(items).__name__}.")
    found: dict[int, Any] = {}
    for item in items:
        if not isinstance(item, kind):
            raise InvalidArgumentError(f"Each {side} must be a {kind.__name__}, not a {type(item).__name__}.")
        id = item.id if isinstance(item, LogicalTensor) else item.logical_tensor.id  # type: ignore[attr-defined]
        if id not in ports:
            raise InvalidArgumentError(f"Tensor {id} is not among the partition's {side}s, which are {list(ports)}.")
        if id in found and (side == "output" or found[id] != item):
            raise InvalidArgumentError(f"Tensor {id} is given twice among the {side}s.")
        found[id] = item
    if len(found) < len(ports):
        missing = [id for id in ports if id not in found]
        raise InvalidArgumentError(f"The {side}s {missing} are missing. The partition's {side}s are {list(ports)}.")
    return found


def inplace_pairs(program: Program, tensors: Mapping[int, LogicalTensor]) -> list[tuple[int, int]]:
    """For each output, an input of the same description that is read only by the elementwise ops that give it."""
    readers = program.readers()
    pairs = []
    for group in Fusion(program).groups():
        output = group.outputs[0]
        reads = [x for node in group.followers for x in node.reads]
        for x in reads if output in program.outputs else ():
            if x in program.inputs and len(readers[x]) == reads.count(x) and _are_alike(tensors[x], tensors[output]):
                pairs.append((x, output))
                break
    return pairs


def is_one_formula(program: Program) -> bool:
    """Whether each element of the one output is written after the inputs' elements in its place are read."""
    is_elementwise = all(isinstance(node.operator, Elementwise) for node in program.nodes)
    return is_elementwise and len(program.outputs) == len(Fusion(program).groups()) == 1


def _are_alike(x: LogicalTensor, y: LogicalTensor) -> bool:
    if x.property == Property.CONSTANT or (x.data_type, x.dims, x.layout_type) != (y.data_type, y.dims, y.layout_type):
        return False
    return x.layout_id == y.layout_id if x.layout_type == LayoutType.OPAQUE else x.strides == y.strides


def outputs_in_place(
    inputs: Mapping[int, np.ndarray], outputs: Mapping[int, np.ndarray], pairs: Sequence[tuple[int, int]]
) -> tuple[int, ...]:
    """The numbers of the outputs that are their input of `pairs`. Any other overlap with an output is refused."""
    others = dict(inputs)
    numbers = []
    for number, (id, out) in enumerate(outputs.items()):
        for other, x in others.items():
            if np.may_share_memory(x, out) and _overlap(x, out):
                if (other, id) not in pairs or _place(x) != _place(out):
                    raise InvalidArgumentError(
                        f"The output {id} overlaps tensor {other} in memory. Only the pairs of inplace_ports, "
                        f"{list(pairs)}, may share a buffer, and then element for element."
                    )
                numbers.append(number)
        others[id] = out
    return tuple(numbers)


def _overlap(x: np.ndarray, y: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(x, y, _MOST_OVERLAP_STEPS))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _place(x: np.ndarray) -> tuple[object, ...]:
    return address_of(x), x.shape, [stride for size, stride in zip(x.shape, x.strides) if size > 1]
