"""Lets a Concat that joins all the parts of a Split again read the whole, which can then be written in its place."""

from dataclasses import replace

from tilewright.compiler.program import Program
from tilewright.ops.indexing import Concat
from tilewright.ops.views import Split


def skip_splits(program: Program) -> Program:
    splits = {node.outputs[0]: node for node in program.nodes if isinstance(node.operator, Split)}
    nodes = []
    for node in program.nodes:
        for first in splits.keys() & node.reads if isinstance(node.operator, Concat) else ():
            split, inputs = splits[first], node.inputs
            start = inputs.index(first)
            stop = start + split.operator.output_count()
            if inputs[start:stop] == split.outputs and stop - start == len(split.outputs):
                if vars(split.operator)["axis"] == vars(node.operator)["axis"]:
                    node = node._replace(inputs=(*inputs[:start], split.inputs[0], *inputs[stop:]))
        nodes.append(node)
    return replace(program, nodes=tuple(nodes))
