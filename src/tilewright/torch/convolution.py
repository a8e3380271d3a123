"""`tw.conv` on torch's tensors, under autograd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tilewright.compiler.executable import Executable, Into
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.layers.functions import conv_recipe
from tilewright.layers.gradients import ALL_GRADIENTS, backward_pass, layout_like
from tilewright.layers.options import ACTIVATIONS, Padding, Sizes, one_of, surroundings
from tilewright.layers.stack import Recipe, recipe_of, shared_stack
from tilewright.runtime.array import Shape, addressable
from tilewright.torch.team import workspaces
from tilewright.torch.tensors import is_batched, shared_array

_WIDENED = (torch.float16, torch.bfloat16)
_arenas = workspaces()


@torch.compiler.disable
def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Sizes = 1,
    groups: int = 1,
    activation: str | None = None,
    data_format: str = "NCX",
    weights_format: str = "OIX",
    algorithm: str = "auto",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
) -> torch.Tensor:
    """`tw.conv` on CPU tensors and on torch's threads. It has derivatives of every order.

    `algorithm` forces only the forward pass.
    """
    tensors = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    _check(tensors)
    # An activation's gradient needs its input, so torch applies it.
    is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
    recipe = conv_recipe(
        tuple(weight.shape),
        bias is not None,
        (stride, padding, dilation),
        padding_mode,
        None if is_recorded else activation,
        (groups, data_format, weights_format, algorithm),
        (torch.get_num_threads() if threads is None else threads, exact, precision),
        surroundings(x.numel() * weight.numel()),
    )
    y = _Convolution.apply(recipe, *(each.float() if x.dtype in _WIDENED else each for each in tensors.values()))
    if is_recorded and activation is not None:
        y = getattr(functional, one_of("activation", ACTIVATIONS, activation))(y)
    result: torch.Tensor = y.to(x.dtype)
    return result


def _check(tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgumentError(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor.")
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise InvalidArgumentError(f"{name} is {tensor.layout} on {tensor.device}, but must be dense on the CPU.")
        if tensor.dtype not in (torch.float32, torch.float64, *_WIDENED):
            raise InvalidArgumentError(f"{name} is {tensor.dtype}, but must be float32, float64, float16 or bfloat16.")
        if tensor.dtype != tensors["x"].dtype:
            raise InvalidArgumentError(
                f"{name} is {tensor.dtype}, but x is {tensors['x'].dtype}. They must be the same."
            )


def _run(
    executable: Executable, arrays: Sequence[np.ndarray], layouts: Sequence[tuple[Shape, Shape]]
) -> list[torch.Tensor]:
    dtype = getattr(torch, arrays[0].dtype.name)
    results = [torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for shape, strides in layouts]
    with _arenas.borrowed() as workspace:
        executable.run_in(workspace, list(map(addressable, arrays)), Into(list(map(shared_array, results))))
    return results


def _for_gradients(recipe: Recipe) -> Recipe:
    """The gradients are other problems, to which the forward pass's algorithm may not apply. They have no bias."""
    (layer,) = recipe.layers
    attributes = tuple((name, "auto" if name == "algorithm" else value) for name, value in layer.attributes)
    return recipe_of((layer._replace(attributes=attributes, has_bias=False),), recipe.settings)


def _is_ncx(recipe: Recipe) -> bool:
    return ("data_format", "NCX") in recipe.layers[0].attributes


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: torch.Tensor) -> torch.Tensor:
        """The tensors are the input, the weight, and the bias if there is one."""
        ctx.recipe = recipe
        ctx.save_for_backward(*tensors[:2])
        arrays = list(map(shared_array, tensors))
        stack = shared_stack(recipe)
        shape = stack.result_shape(*(array.shape for array in arrays))
        return _run(stack.executable(arrays[0]), arrays, [layout_like(arrays[0], shape, _is_ncx(recipe))])[0]

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if is_batched(dy):
            raise UnsupportedError("tilewright.torch.conv takes no batched gradients, as from vectorize=True.")
        needed = ctx.needs_input_grad[1:]
        names = tuple(name for name, is_needed in zip(ALL_GRADIENTS, needed) if is_needed)
        gradients = dict(zip(names, _Gradients.apply(_for_gradients(ctx.recipe), names, dy, *ctx.saved_tensors)))
        return None, *map(gradients.get, ALL_GRADIENTS[: len(needed)])


class _Gradients(torch.autograd.Function):
    """The gradients in `names`. Each is linear in each of its inputs, so its own gradients are the same products."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, names: tuple[str, ...], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The tensors are dy, the input and the weight."""
        ctx.recipe = recipe
        ctx.names = names
        ctx.save_for_backward(*tensors)
        arrays = list(map(shared_array, tensors))
        backward = backward_pass(recipe, names)
        return tuple(_run(backward.executable, arrays, backward.layouts(*arrays)))

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        recipe = ctx.recipe
        dy, x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = map(dict(zip(ctx.names, upstream)).get, ALL_GRADIENTS)
        for_dy = torch.zeros_like(dy)
        for_x = None
        for_weight = None
        if of_x is not None:
            for_dy = for_dy + _Convolution.apply(recipe, of_x, weight)
            (for_weight,) = _Gradients.apply(recipe, ("weight",), dy, of_x, weight)
        if of_weight is not None:
            for_dy = for_dy + _Convolution.apply(recipe, x, of_weight)
            (for_x,) = _Gradients.apply(recipe, ("x",), dy, x, of_weight)
        if of_bias is not None:
            for_dy = for_dy + (of_bias.reshape(-1, *[1] * (dy.ndim - 2)) if _is_ncx(recipe) else of_bias)
        return None, None, for_dy, for_x, for_weight
