"""Replaces a costly function of one 8-bit tensor, such as SiLU between quantisers, by a table of its 256 results."""

from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import MOST_OPS, Editor
from tilewright.compiler.passes.join_quantised.levels import levels_type
from tilewright.compiler.program import Node
from tilewright.errors import Error
from tilewright.jit import TABLE, UINT8
from tilewright.op import Op
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Spec
from tilewright.ops.quantisation import DequantizeLinear, LookUp

# A chain of only these takes no longer to compute than to look up.
_CHEAP = {"DequantizeLinear", "MultiplyAdd", "RoundToLevels", "FlipSign", "ReLU", "Clamp", "Add", "Multiply"}


class _Function(NamedTuple):
    """A tensor whose elements each depend on the same element of one uint8 tensor, and on nothing else."""

    levels: int
    values: np.ndarray
    """The tensor's value for each of the 256 levels."""
    ops: tuple[Op, ...] = ()
    is_costly: bool = False


def tabulate(editor: Editor) -> None:
    functions: dict[int, _Function] = {}
    for node in editor.visit(Elementwise):
        if isinstance(node.operator, DequantizeLinear) and levels_type(editor, node) == UINT8:
            functions.setdefault(node.reads[0], _Function(node.reads[0], np.arange(256, dtype=UINT8)))
        function = _composed(node, functions, editor)
        if function is None:
            continue
        functions[node.outputs[0]] = function
        if function.is_costly and function.values.dtype == UINT8:
            table = np.ascontiguousarray(function.values).view(TABLE).reshape(())
            editor.add(LookUp(), [function.levels, table], function.ops, node.outputs[0])


def _composed(node: Node, functions: dict[int, _Function], editor: Editor) -> _Function | None:
    """The node's result as a `_Function`, if its inputs are functions of one tensor, or single numbers."""
    sources = [functions[tensor] for tensor in node.reads if tensor in functions]
    if not isinstance(node.operator, Elementwise) or len({source.levels for source in sources}) != 1:
        return None
    inputs = [functions[x].values if x in functions else editor.constants.get(x) for x in node.reads]
    if any(x not in functions and (value is None or value.ndim) for x, value in zip(node.reads, inputs)):
        return None
    try:
        node.operator.infer(*[Spec.of(value) for value in inputs if value is not None])
    except Error:
        # The op stays, and is refused with its own name when its shapes are inferred.
        return None
    values = node.operator.evaluate(*[value for value in inputs if value is not None])
    ops = tuple(dict.fromkeys([*(op for source in sources for op in source.ops), *node.ops]))[:MOST_OPS]
    is_costly = type(node.operator).__name__ not in _CHEAP or any(source.is_costly for source in sources)
    return _Function(sources[0].levels, values, ops, is_costly) if values.shape == (256,) else None
