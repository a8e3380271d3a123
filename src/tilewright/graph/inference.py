"""Works out each tensor's type and shape, and the values of shape arithmetic, from those of the inputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.graph.program import Node, Program
from tilewright.ops.operator import Operator, Spec

MAX_RANK = 32
MOST_ELEMENTS = 1 << 27
"""The largest value that is ever computed in advance. Weights get this large, but a tiny file could ask for more."""
# A value that no shape depends on is left to the kernels beyond this size, so that plans stay small.
_FEW_ELEMENTS = 1 << 14


def shaping_tensors(program: Program) -> set[int]:
    """The tensors whose values some shape depends on."""
    tensors: set[int] = set()
    for node in reversed(program.nodes):
        if is_foldable(node.operator) and not tensors.isdisjoint(node.outputs) or node.operator.is_dynamic:
            tensors.update(node.reads)
        tensors.update(node.value_reads)
    return tensors


def infer_nodes(nodes: Iterable[Node], specs: dict[int, Spec], shaping: set[int]) -> None:
    """Add the specs of all that the nodes write."""
    for node in nodes:
        is_needed = node.operator.is_dynamic or not shaping.isdisjoint(node.outputs)
        specs.update(zip(node.outputs, infer_node(node, specs, MOST_ELEMENTS if is_needed else _FEW_ELEMENTS)))


def infer_node(node: Node, specs: Mapping[int, Spec], most_elements: int) -> list[Spec]:
    """The specs of a node's outputs. They have values if the inputs do, unless they would exceed `most_elements`."""
    operator, inputs = node.operator, [None if tensor is None else specs[tensor] for tensor in node.inputs]
    try:
        unknown = [number for number, x in enumerate(inputs) if x is not None and x.value is None]
        for number in operator.value_inputs:
            if number in unknown:
                raise UnsupportedError(f"input {number} sets a shape, so it cannot depend on the data.")
        results = as_list(operator.infer(*inputs))
        if max([len(result.shape) for result in results]) > MAX_RANK:
            raise UnsupportedError(f"its result has more than {MAX_RANK} axes.")
        if not unknown and is_foldable(operator):
            if all(math.prod(size or 1 for size in result.shape) <= most_elements for result in results):
                with np.errstate(all="ignore"):
                    values = as_list(operator.evaluate(*(x and x.value for x in inputs)))
                return [Spec.of(np.asarray(value)) for value in values]
        return results
    except Error as error:
        raise type(error)(f"{node}: {error}") from None


def is_foldable(operator: Operator) -> bool:
    return hasattr(operator, "evaluate") and not operator.is_random


def as_list(result: Any) -> list[Any]:
    return result if type(result) is list else [result]
