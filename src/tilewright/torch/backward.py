"""Handles the backward passes that the kernels cannot run: batched ones, and those that are differentiated again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from tilewright.errors import UnsupportedError
from tilewright.torch.private_tensors import is_traced_as_planes
from tilewright.torch.tensors import is_batched


def with_pytorch_fallback(stitched: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """Run `stitched`, or the traced backward graph if the upstream gradients are batched or may carry tangents."""
    are_planes = list(map(is_traced_as_planes, module.graph.find_nodes(op="placeholder")))

    def run(*inputs: Any) -> Any:
        if forward_ad._current_level < 0 and not any(map(is_batched, inputs)):
            return stitched(*inputs)
        # The forward graph saved its images channels-last, but the views here need the strides that were traced.
        return module(*(x.contiguous() if is_planes else x for x, is_planes in zip(inputs, are_planes)))

    return run


def call_once_differentiable(traced: Callable[..., Any], *inputs: Any) -> Any:
    """Call a traced graph, and make its backward pass refuse `create_graph=True`.

    torch refuses only a second derivative through the saved tensors. One by any other input would lack terms.
    """
    if not torch.is_grad_enabled():
        return traced(*inputs)
    seen = {None, *_histories(inputs)}
    outputs = traced(*inputs)
    # An input that the graph changed in place has a new history too. Views and copies may lie before the graph's node.
    pending = _histories([*inputs, *outputs])
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.name() == "CompiledFunctionBackward":
            node.register_prehook(_refuse_create_graph)
            break
        pending += [earlier for earlier, _ in node.next_functions]
    return outputs


def _histories(values: Sequence[Any]) -> list[Any]:
    return [value.grad_fn for value in values if isinstance(value, torch.Tensor)]


def _refuse_create_graph(_: object) -> None:
    # In a backward pass, gradients are enabled only by that keyword.
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "A compiled model has no second derivative, so its backward pass cannot take create_graph=True. "
            'Call the uncompiled model for this term, or call it under torch.compiler.set_stance("force_eager").'
        )
