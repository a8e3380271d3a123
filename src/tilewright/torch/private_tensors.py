"""Finds the tensors of a training step that only the kernels read, whose layout and memory are free to choose."""

from collections.abc import Collection

import torch
from torch import fx

from tilewright.torch.tensors import Layout

# Their results are channels-last, whatever the layout of their inputs.
_LAYERS = ("convolution", "batch_norm", "pool")
_SIZE = torch.ops.aten.sym_size.int


def private_layouts(graph: fx.Graph, ours: Collection[fx.Node], returned: int) -> dict[fx.Node, Layout]:
    """The results that only `ours` read, here or in the backward graph. The caller sees the first `returned` outputs.

    Images among them stay channels-last, as the kernels write them.
    """
    (outputs,) = graph.output_node().args
    assert isinstance(outputs, list | tuple)
    public = set(outputs[:returned])
    images: set[fx.Node] = set()
    layouts = {}
    for node in filter(ours.__contains__, graph.nodes):
        follows_image = not getattr(node.target, "is_view", False) and not images.isdisjoint(node.all_input_nodes)
        if follows_image or any(word in str(node.target) for word in _LAYERS):
            images.add(node)
        if isinstance(node.meta["val"], torch.Tensor) and node not in public and not is_read_by_pytorch(node, ours):
            traced = Layout.of(node.meta["val"])
            layouts[node] = traced.as_channels_last() if node in images and is_traced_as_planes(node) else traced
    return layouts


def is_traced_as_planes(node: fx.Node) -> bool:
    value = node.meta.get("val")
    is_image = isinstance(value, torch.Tensor) and value.layout == torch.strided and value.ndim > 2
    return is_image and Layout.of(node.meta["val"]).is_row_major


def is_read_by_pytorch(node: fx.Node, ours: Collection[fx.Node]) -> bool:
    """Whether some op in PyTorch reads the node's elements. Its `view` would need the strides that were traced."""
    return any(user.op != "output" and user not in ours and user.target is not _SIZE for user in node.users)
