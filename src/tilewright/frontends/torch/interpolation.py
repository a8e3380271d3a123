"""Keeps `F.interpolate` in one piece: tracing would turn it into dozens of ops on indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.nn import functional

_MODES = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")},
}
"""How the names of each mode's ATen ops begin."""


def keep_interpolations(module: torch.fx.GraphModule) -> None:
    """Make a graph from Dynamo call `tilewright::interpolate`, which tracing does not look into."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        node.target = _interpolate
    module.recompile()


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    sizes, scales = (
        x if x is None or isinstance(x, Sequence) else [x] * (input.ndim - 2) for x in (size, scale_factor)
    )
    has_numbers = not any(isinstance(x, torch.Tensor) for x in (*(sizes or ()), *(scales or ())))
    # The op has no rules for forward mode or for torch.func.
    is_plain = forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()
    if mode not in _MODES or antialias or input.dtype != torch.float32 or not has_numbers or not is_plain:
        return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    scales = scales and [float(scale) for scale in scales]
    return _opaque_interpolate(input, sizes, scales, mode, align_corners, recompute_scale_factor)


def _in_pytorch(
    x: torch.Tensor,
    sizes: Sequence[int] | None,
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute: bool | None,
) -> torch.Tensor:
    return functional.interpolate(x, sizes, scales, mode, align_corners, recompute)


def _traced_result(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """The op's result during tracing. Tracing alone loses channels-last where the result has axes of size 1."""
    shape = _in_pytorch(x, *arguments).shape
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


def _keep_for_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, _, scales, ctx.mode, ctx.align_corners, recompute = inputs
    ctx.shape = x.shape
    ctx.scales = [] if recompute or scales is None else scales


def _gradient(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """The gradient by the one op that eager mode would call."""
    backward = getattr(torch.ops.aten, f"{_MODES[ctx.mode]}{dy.ndim - 2}d_backward")
    corners = [] if ctx.mode.startswith("nearest") else [bool(ctx.align_corners)]
    return backward(dy, dy.shape[2:], ctx.shape, *corners, *ctx.scales), *[None] * 5


_opaque_interpolate = torch.library.custom_op("tilewright::interpolate", _in_pytorch, mutates_args=())
_opaque_interpolate.register_fake(_traced_result)
_opaque_interpolate.register_autograd(_gradient, setup_context=_keep_for_gradient)
