"""The rules for ops that make, reshape and index tensors."""


import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.node import Node
from tilewright.frontends.onnx.rules.rule import Rule, same_as
from tilewright.logical_tensor import LogicalTensor


def _constant(node: Node) -> LogicalTensor:
    for name, kind, dtype in (
        ("value", np.ndarray, None),
        ("value_float", float, np.float32),
        ("value_floats", tuple, np.float32),
        ("value_int", int, np.int64),
        ("value_ints", tuple, np.int64),
    ):
        if node.has(name):
            return node.constant(node.get(name, kind), dtype)
    raise UnsupportedError("only dense numbers are supported as its value.")


RULES: dict[str, Rule] = {
    "Concat": lambda node: node.op("Concat", *node.inputs, axis=node.get("axis", int)),
    "Constant": _constant,
    "Flatten": same_as("Flatten", axis=1),
    "Gather": same_as("Gather", axis=0),
    "Identity": same_as("Identity"),
    "Reshape": lambda node: node.op("Reshape", *node.inputs, special_zero=not node.get("allowzero", int, 0)),
    "Shape": lambda node: node.op(
        "Shape", *node.inputs, start=node.get("start", int, 0), end=node.get("end", int, None)
    ),
    "Squeeze": lambda node: node.op("Squeeze", node.input(0), node.list_input(1, "axes")),
    "Unsqueeze": lambda node: node.op("Unsqueeze", node.input(0), node.list_input(1, "axes")),
}
