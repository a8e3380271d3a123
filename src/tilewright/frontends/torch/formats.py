"""Corrects the layouts that tracing predicts wrongly, so that results have eager mode's strides."""

from functools import partial
from operator import is_not

import torch
from torch import fx
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional


def keep_formats(module: fx.GraphModule) -> None:
    """Add to a graph from Dynamo a change of layout after each op whose traced result differs from the real one."""
    graph = module.graph
    for node in list(graph.nodes):
        # Where a size depends on the data, tracing cannot tell which layout the input has.
        if not _follows_its_input(node) or free_unbacked_symbols(node.meta["example_value"]):
            continue
        layout = suggest_memory_format(node.args[0].meta["example_value"])
        if not node.meta["example_value"].is_contiguous(memory_format=layout):
            with graph.inserting_after(node):
                mended = graph.call_method("contiguous", (node,), {"memory_format": layout})
            node.replace_all_uses_with(mended, partial(is_not, mended))
    module.recompile()


def _follows_its_input(node: fx.Node) -> bool:
    """Whether torch's CPU kernel for the node writes channels-last for such an input, and else a contiguous tensor."""
    if node.op != "call_function" or not node.args:
        return False
    if node.target in (functional.pad, torch._C._nn.pad):
        mode = node.args[2] if len(node.args) > 2 else node.kwargs.get("mode")
        return mode in ("reflect", "replicate") and node.meta["example_value"].ndim == 5
    return node.target is functional.batch_norm
