"""Works out each tensor's type and shape, and the values of shape arithmetic, from those of the inputs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.graph.program import Node
from tilewright.ops.operator import Spec

MAX_RANK = 32


def infer_node(node: Node, specs: Mapping[int, Spec], most_elements: int) -> list[Spec]:
    """The specs of a node's outputs. They have values if the inputs do, unless they would exceed `most_elements`."""
    operator, inputs = node.operator, [None if tensor is None else specs[tensor] for tensor in node.inputs]
    try:
        for number, x in enumerate(inputs):
            if number in operator.value_inputs and x is not None and x.value is None:
                raise UnsupportedError(f"input {number} sets a shape, so it cannot depend on the data.")
        results = as_list(operator.infer(*inputs))
        if any(result.rank > MAX_RANK for result in results):
            raise UnsupportedError(f"its result has more than {MAX_RANK} axes.")
        if hasattr(operator, "evaluate") and all(x is None or x.value is not None for x in inputs):
            if all(math.prod(size or 1 for size in result.shape) <= most_elements for result in results):
                with np.errstate(all="ignore"):
                    values = as_list(operator.evaluate(*(x and x.value for x in inputs)))
                return [Spec.of(np.asarray(value)) for value in values]
        return results
    except Error as error:
        raise type(error)(f"{node}: {error}") from None


def as_list(result: Any) -> list[Any]:
    return result if type(result) is list else [result]
