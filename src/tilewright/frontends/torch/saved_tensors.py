"""Splits a training step into its forward and backward graphs, so that few tensors are saved between them.

Each saved tensor is written to memory of its own, and so ends a chain of fused ops.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import default_partition, must_recompute

aten = torch.ops.aten

_MAX_POOL_RANKS = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}
# The positions among the arguments of `native_batch_norm_backward`.
_RUNNING_STATISTICS = (3, 4)
_BATCH_STATISTICS = (5, 6)
_IS_TRAINING = 7


def split_step(joint: fx.GraphModule, inputs: Any, **keywords: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """As torch's `default_partition`, which saves each tensor of the forward pass that a backward node reads."""
    graph = joint.graph
    for node in [node for node in graph.nodes if node.op == "call_function" and not _is_forward(node)]:
        _skip_copies(node)
        _drop_unused_statistics(node)
        _drop_indices(node)
        _read_clamped_result(node)
        _repeat_views(graph, node)
    _copy_changed_inputs(graph)
    joint.recompile()
    return default_partition(joint, inputs, **keywords)


def _is_forward(node: fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_forward")


def _is_view(node: fx.Node) -> bool:
    """Whether the node's results share the memory of its first argument."""
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def _is_private(node: fx.Node) -> bool:
    """Whether only the graph holds the node's memory. The caller may edit any other tensor before the backward pass."""
    return node.op == "call_function" and not _is_view(node) and not _reaches_caller(node)


def _reaches_caller(node: fx.Node) -> bool:
    return any(user.op == "output" or (_is_view(user) and _reaches_caller(user)) for user in node.users)


def _skip_copies(node: fx.Node) -> None:
    """Autograd saves a copy of what an in-place op overwrites, but in a traced graph nothing is overwritten."""
    for given in node.all_input_nodes:
        if given.target is aten.clone.default and _is_forward(given) and not given.kwargs:
            (source,) = given.all_input_nodes
            if _is_private(source):
                node.replace_input_with(given, source)


def _drop_unused_statistics(node: fx.Node) -> None:
    if node.target is aten.native_batch_norm_backward.default:
        for position in _RUNNING_STATISTICS if node.args[_IS_TRAINING] else _BATCH_STATISTICS:
            node.update_arg(position, None)


def _drop_indices(node: fx.Node) -> None:
    """A max pool's gradient finds the maxima again, which is faster than storing an int64 for each."""
    if node.target in _MAX_POOL_RANKS:
        x = node.all_input_nodes[1].meta["val"]
        if x.dtype == torch.float32 and x.ndim == _MAX_POOL_RANKS[node.target] + 2:
            node.target = torch.ops.tilewright.max_pool_backward.default
            node.args = node.args[:-1]


def _read_clamped_result(node: fx.Node) -> None:
    """A clamp's result tells as well as its input where it clamped, and the next layer saves the result anyway."""
    if node.target is aten.hardtanh_backward.default:
        _, x, *bounds = node.args
        assert isinstance(x, fx.Node)
        for user in list(x.users):
            if user.target is aten.hardtanh.default and list(user.args[1:]) == bounds and _is_forward(user):
                if _is_private(user):
                    return node.update_arg(1, user)


def _repeat_views(graph: fx.Graph, node: fx.Node) -> None:
    """Let the backward graph make its own views. The forward graph would have to stop for PyTorch to make them."""
    for given in node.all_input_nodes:
        if _is_forward(given) and _is_view(given) and given.target is not operator.getitem:
            with graph.inserting_before(node):
                repeated = graph.node_copy(given)
            repeated.meta["partitioner_tag"] = "is_backward"
            node.replace_input_with(given, repeated)
            _repeat_views(graph, repeated)


def _copy_changed_inputs(graph: fx.Graph) -> None:
    """Checkpointed layers run again after the forward pass has changed its inputs, such as running statistics."""
    outputs = graph.output_node().meta["desc"]
    changed = {output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)}
    for given in graph.find_nodes(op="placeholder"):
        if given.meta["desc"] in changed:
            for user in list(filter(must_recompute, given.users)):
                with graph.inserting_before(user):
                    copied = graph.call_function(aten.clone.default, (given,))
                copied.meta.update(val=given.meta["val"], partitioner_tag="is_forward")
                user.replace_input_with(given, copied)


def _max_pool_backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    ceil: bool,
) -> torch.Tensor:
    """The op in PyTorch, for a pool that the kernels refuse."""
    pool = f"max_pool{x.ndim - 2}d_with_indices"
    window = (kernel, strides, padding, dilations, ceil)
    _, indices = getattr(aten, pool)(x, *window)
    dx: torch.Tensor = getattr(aten, f"{pool}_backward")(dy, x, *window, indices)
    return dx


# As a composite of torch's own ops, it passes batches and tangents on.
torch.library.define("tilewright::max_pool_backward", torch.library.infer_schema(_max_pool_backward, mutates_args=()))
torch.library.impl("tilewright::max_pool_backward", "CompositeImplicitAutograd", _max_pool_backward)
