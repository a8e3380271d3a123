"""Finds the images that a training step keeps channels-last, as the kernels write them, where eager mode would not."""

from collections.abc import Collection

import torch
from torch import fx

from tilewright.torch.tensors import Layout

# Their results are channels-last, whatever the layout of their inputs.
_LAYERS = ("convolution", "batch_norm", "pool")
_SIZE = torch.ops.aten.sym_size.int


def channels_last_results(graph: fx.Graph, ours: Collection[fx.Node], returned: int) -> set[fx.Node]:
    """The images that only `ours` read, here or in the backward graph. The caller sees `returned` outputs."""
    images: set[fx.Node] = set()
    for node in graph.nodes:
        is_view = getattr(node.target, "is_view", False)
        follows_image = not is_view and not images.isdisjoint(node.all_input_nodes)
        if node in ours and (follows_image or any(word in str(node.target) for word in _LAYERS)):
            images.add(node)
    (outputs,) = graph.output_node().args
    assert isinstance(outputs, list | tuple)
    images.difference_update(outputs[:returned])
    return {node for node in images if is_traced_as_planes(node) and not is_read_by_pytorch(node, ours)}


def is_traced_as_planes(node: fx.Node) -> bool:
    value = node.meta.get("val")
    is_image = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.ndim > 2
    return is_image and Layout.of(node.meta["val"]).is_row_major


def is_read_by_pytorch(node: fx.Node, ours: Collection[fx.Node]) -> bool:
    """Whether some op in PyTorch reads the node's elements. Its `view` would need the strides that were traced."""
    return any(user.op != "output" and user not in ours and user.target is not _SIZE for user in node.users)
