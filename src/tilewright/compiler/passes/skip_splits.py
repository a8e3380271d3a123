"""Lets a Concat that joins all the parts of a Split again read the whole, which can then be written in its place."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.ops.movement.indexing import Concat, Rejoin
from tilewright.ops.movement.views import Split


def skip_splits(program: Program) -> Program:
    splits = {node.outputs[0]: node for node in program.nodes if isinstance(node.operator, Split)}
    nodes = []
    for node in program.nodes:
        if isinstance(node.operator, Concat):
            rewrites = (_rejoined(node, splits[x], program.constants) for x in node.reads if x in splits)
            node = next(filter(None, rewrites), node)
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))


def _rejoined(concat: Node, split: Node, constants: Mapping[int, np.ndarray]) -> Node | None:
    """The Concat with the Split's input in place of its parts, if it reads them all in order."""
    joining = concat.operator
    splitting = split.operator
    assert isinstance(joining, Concat) and isinstance(splitting, Split)
    start = concat.inputs.index(split.outputs[0])
    stop = start + splitting.parts
    if joining.axis != splitting.axis or len(split.outputs) != splitting.parts:
        return None
    sizes = constants.get(split.reads[1]) if len(split.reads) > 1 else np.zeros(0, np.int64)
    if concat.inputs[start:stop] != split.outputs or sizes is None or sizes.dtype.kind != "i" or sizes.ndim != 1:
        return None
    rejoin = Rejoin(
        axis=joining.axis, position=start, parts=splitting.parts, uneven=splitting.uneven, sizes=tuple(sizes.tolist())
    )
    return concat._replace(operator=rejoin, inputs=(*concat.inputs[:start], split.inputs[0], *concat.inputs[stop:]))
