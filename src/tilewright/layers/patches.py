"""`im2col` and `col2im`: an image as a matrix of its patches, and the sum of such patches as an image."""

from typing import Any

import numpy as np

import tilewright.layers.patch_ops  # noqa: F401 (It enters its ops in `KINDS`.)
from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT16
from tilewright.layers.calls import Keywords, call
from tilewright.layers.options import (
    Padding,
    Sizes,
    layer_settings,
    per_axis,
    remembered,
    surroundings,
    window_attributes,
)
from tilewright.layers.stack import Recipe, StackLayer, checked_out, float_array, recipe_of, shared_stack


def im2col(
    x: Any,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The patches of `x` (N, C, *size) as (N, C × taps, positions), like torch's `unfold`, in 1-D, 2-D or 3-D."""
    keywords = (kernel_size, stride, padding, dilation)
    x = float_array("x", x)
    if x.itemsize != 2:
        return call(_prepare_im2col, keywords, (x,), out)
    # Copying needs no arithmetic, so 16-bit floats travel as their bits.
    recipe, _ = _prepare_im2col(keywords, x)
    if out is None:
        return recipe.run([x.view(INT16)]).view(x.dtype)
    recipe.run([x.view(INT16)], checked_out(out, shared_stack(recipe).result_shape(x.shape), x.dtype).view(INT16))
    return out


def _prepare_im2col(keywords: Keywords, x: np.ndarray) -> tuple[Recipe, list[np.ndarray]]:
    if not 3 <= x.ndim <= 5:
        raise InvalidArgumentError(f"x has shape {x.shape}, but needs a batch, channels and 1 to 3 spatial axes.")
    return _im2col_recipe(x.ndim - 2, keywords, surroundings(x.size)), [x]


@remembered
def _im2col_recipe(rank: int, keywords: Keywords, _surroundings: object) -> Recipe:
    return _recipe("Unfold", "im2col", rank, *keywords)


def col2im(
    columns: Any,
    output_size: Sizes,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The transpose of `im2col`, like torch's `fold`: patches are added where they overlap, into (N, C, *output_size).

    If no argument has an entry for each axis, there are two axes, as in torch.
    """
    return call(_prepare_col2im, (output_size, kernel_size, stride, padding, dilation), (columns,), out)


def _prepare_col2im(keywords: Keywords, columns: Any) -> tuple[Recipe, list[np.ndarray]]:
    columns = float_array("columns", columns)
    if columns.ndim != 3:
        raise InvalidArgumentError(f"columns has shape {columns.shape}, but must be (N, C × taps, positions).")
    return _col2im_recipe(keywords, surroundings(columns.size)), [columns]


@remembered
def _col2im_recipe(keywords: Keywords, _surroundings: object) -> Recipe:
    output_size, *window = keywords
    rank = _stated_rank(*keywords)
    if not 1 <= rank <= 3:
        raise InvalidArgumentError(
            f"output_size is {output_size!r}, with {rank} spatial axes, but there must be 1 to 3."
        )
    return _recipe("Fold", "col2im", rank, *window, size=per_axis("output_size", output_size, rank, 0))


def _stated_rank(*arguments: Any) -> int:
    """The length of the first argument that has an entry for each axis, or else 2."""
    sized = (value for value in arguments if hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0)
    return next((len(value) for value in sized if not isinstance(value, str)), 2)


def _recipe(kind: str, name: str, rank: int, kernel_size: Sizes, *window: Any, **attributes: Any) -> Recipe:
    taps = per_axis("kernel_size", kernel_size, rank, 1)
    attributes |= window_attributes(taps, *window) | {"taps": taps}
    layer = StackLayer(kind, name, tuple(attributes.items()), has_bias=False, activation=None, has_weights=False)
    return recipe_of((layer,), layer_settings(None, exact=True, precision="float32"))
