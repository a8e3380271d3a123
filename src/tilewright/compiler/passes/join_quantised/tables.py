"""Replaces a chain of ops on one 8-bit tensor, such as HardSwish between quantisers, by a table of its 256 results.

The table is computed from the ops as the file states them, so it keeps each of their roundings. A step that differs by
channel ends a chain: a table for each channel would take a gather, which is slower than that step's arithmetic.
"""

from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import MOST_OPS, Editor
from tilewright.compiler.passes.join_quantised.levels import levels_type, parameters_of
from tilewright.compiler.program import Node
from tilewright.errors import Error
from tilewright.jit import TABLE, UINT8
from tilewright.op import Op
from tilewright.ops.elementwise import Broadcasting, Elementwise
from tilewright.ops.movement.shapes import Identity
from tilewright.ops.operator import Spec
from tilewright.ops.pooling import MaxPool
from tilewright.ops.quantisation import DequantizeLinear, LookUp, Quantiser, QuantizeLinear

_EVERY_LEVEL = np.arange(256, dtype=UINT8)
# Between two quantisers, these fold into one multiply-add, which takes no longer than a table.
_CHEAP = {"DequantizeLinear", "QuantizeLinear", "FlipSign", "ReLU", "ReLU6", "Clamp", "Clip", "Add", "Multiply"}


class _Function(NamedTuple):
    """A tensor whose elements each depend on the same element of one uint8 tensor, and on nothing else."""

    levels: int
    values: np.ndarray = _EVERY_LEVEL
    """The tensor's value for each of the 256 levels."""
    ops: tuple[Op, ...] = ()
    rank: int = 0
    """The highest rank of the single numbers that went into it. The result has at least that rank."""
    is_rounded: bool = False
    is_costly: bool = False


def tabulate(editor: Editor) -> None:
    stored = _stored_levels(editor)
    functions: dict[int, _Function] = {}
    for node in editor.visit(Elementwise):
        if _dequantises_bytes(editor, node):
            functions.setdefault(node.reads[0], _Function(node.reads[0]))
        if (pool := _pool_after_chain(editor, node, functions)) is None:
            _extend_chain(editor, node, functions, stored)
            continue
        # The quantiser moves ahead of the pool, and so into the chain.
        levels = editor.new_tensor()
        quantiser = node._replace(inputs=(pool.reads[0], *node.inputs[1:]), outputs=(levels,))
        editor.insert(quantiser)
        _extend_chain(editor, quantiser, functions, stored)
        editor.add(pool.operator, [levels], pool.ops, node.outputs[0])


def _pool_after_chain(editor: Editor, node: Node, functions: dict[int, _Function]) -> Node | None:
    """The max pool between a chain and this node, if the node is a quantiser that may as well come first.

    Quantising keeps the order of all floats but NaN, which a pool passes on.
    """
    if not isinstance(node.operator, QuantizeLinear) or parameters_of(editor, node) is None:
        return None
    pool = editor.sole_writer(node.reads[0], MaxPool)
    function = None if pool is None else functions.get(pool.reads[0])
    return pool if function is not None and not np.isnan(function.values).any() else None


def _extend_chain(editor: Editor, node: Node, functions: dict[int, _Function], stored: set[int]) -> None:
    function = _composed(node, functions, editor)
    if function is None:
        return
    result = node.outputs[0]
    if function.values.dtype == UINT8:
        function = _replace_chain(editor, function, result)
    # A later chain starts from levels that are stored anyway. Else its source would have to be stored as well.
    if function.values.dtype != UINT8 or result not in stored:
        functions[result] = function


def _replace_chain(editor: Editor, function: _Function, result: int) -> _Function:
    """Let one node write `result` if that gains, and give the function that a longer chain goes on from."""
    if function.rank == 0 and np.array_equal(function.values, _EVERY_LEVEL):
        editor.add(Identity(), [function.levels], function.ops, result)
        return _Function(function.levels)
    if function.is_costly:
        table = np.ascontiguousarray(function.values).view(TABLE).reshape((1,) * function.rank)
        editor.add(LookUp(), [function.levels, table], function.ops, result)
    return function


def _dequantises_bytes(editor: Editor, node: Node) -> bool:
    return isinstance(node.operator, DequantizeLinear) and levels_type(editor, node) == UINT8


def _stored_levels(editor: Editor) -> set[int]:
    """The tensors that something other than their chain reads, as they are or dequantised."""
    starts: dict[int, int] = {}
    stored = set(editor.outputs)
    for node in editor.nodes():
        if _dequantises_bytes(editor, node):
            starts.setdefault(node.reads[0], node.reads[0])
        sources = {starts.get(x) for x in node.reads if not _is_number(editor, x)}
        if isinstance(node.operator, Elementwise) and len(sources) == 1 and (start := sources.pop()) is not None:
            starts[node.outputs[0]] = start
        else:
            stored.update(node.reads)
    return stored | {node.reads[0] for node in editor.nodes(DequantizeLinear) if node.outputs[0] in stored}


def _is_number(editor: Editor, tensor: int) -> bool:
    return tensor in editor.constants and editor.constants[tensor].size == 1


def _composed(node: Node, functions: dict[int, _Function], editor: Editor) -> _Function | None:
    """The node's result as a `_Function`, if its inputs are functions of one tensor, or single numbers."""
    operator = node.operator
    sources = [functions[tensor] for tensor in node.reads if tensor in functions]
    if not isinstance(operator, Elementwise) or len({source.levels for source in sources}) != 1:
        return None
    if not all(x in functions or _is_number(editor, x) for x in node.reads):
        return None
    inputs = [functions[x].values if x in functions else editor.constants[x] for x in node.reads]
    # In any other op, a vector of one number says that an axis has one position, which has to be checked.
    if not isinstance(operator, Broadcasting | Quantiser) and any(x.ndim for x in inputs if x.size == 1):
        return None
    specs = [Spec.of(value) for value in inputs]
    try:
        operator.infer(*specs)
    except Error:
        # The op stays, and is refused with its own name when its shapes are inferred.
        return None
    number_ranks = [len(shape) for shape, x in zip(operator.aligned(*specs), inputs) if x.size == 1]
    is_rounded = any(source.is_rounded for source in sources)
    rounds = isinstance(operator, QuantizeLinear)
    is_costly = type(operator).__name__ not in _CHEAP or (rounds and is_rounded)
    return _Function(
        sources[0].levels,
        np.broadcast_to(operator.evaluate(*inputs).ravel(), _EVERY_LEVEL.shape),
        ops=tuple(dict.fromkeys([*(op for source in sources for op in source.ops), *node.ops]))[:MOST_OPS],
        rank=max(number_ranks + [source.rank for source in sources]),
        is_rounded=rounds or is_rounded,
        is_costly=is_costly or any(source.is_costly for source in sources),
    )
