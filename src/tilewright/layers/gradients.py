"""The gradients of `conv` and `conv_transpose`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

import tilewright.layers.padding_gradient  # noqa: F401 (It enters its op in `KINDS`.)
from tilewright.compiler.executable import Executable, Into
from tilewright.compiler.program import Program
from tilewright.dtypes import narrowed, widened
from tilewright.errors import InvalidArgumentError
from tilewright.layers.functions import conv_recipe, transposed_recipe
from tilewright.layers.options import Padding, Sizes, one_of, remembered, surroundings
from tilewright.layers.stack import (
    Recipe,
    Stack,
    StackLayer,
    float_array,
    release_if_large,
    shared_workspaces,
    weight_array,
)
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op
from tilewright.runtime.array import Shape, channels_last, dense_strides
from tilewright.runtime.memory import fresh_array
from tilewright.sizes.classes import NARROW

ALL_GRADIENTS = ("x", "weight", "bias")


class Gradients(NamedTuple):
    """The gradients of a layer's input, weight and bias. One that was not asked for is None."""

    x: np.ndarray | None
    weight: np.ndarray | None
    bias: np.ndarray | None


def conv_grad(
    dy: Any,
    x: Any,
    weight: Any,
    *,
    only: str | Sequence[str] = ALL_GRADIENTS,
    stride: Sizes = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str = "NCX",
    weights_format: str = "OIX",
    algorithm: str = "auto",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
) -> Gradients:
    """The gradients of `conv(x, weight, bias, ...)`, given `dy`, that of its result. `only` names those to compute."""
    dy, x, weight = _arrays(dy, x, weight)
    recipe = conv_recipe(
        weight.shape,
        False,
        (stride, padding, dilation),
        padding_mode,
        None,
        (groups, data_format, weights_format, algorithm),
        (threads, exact, precision),
        surroundings(x.size * weight.size),
    )
    return _gradients(recipe, _names(only), dy, x, weight)


def conv_transpose_grad(
    dy: Any,
    x: Any,
    weight: Any,
    *,
    only: str | Sequence[str] = ALL_GRADIENTS,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    data_format: str = "NCX",
    weights_format: str = "IOX",
    algorithm: str = "auto",
    exact: bool = False,
    precision: str = "float32",
    threads: int | None = None,
) -> Gradients:
    """As `conv_grad`, for `conv_transpose`."""
    dy, x, weight = _arrays(dy, x, weight)
    recipe = transposed_recipe(
        weight.shape,
        False,
        (stride, padding, dilation),
        output_padding,
        None,
        (groups, data_format, weights_format, algorithm),
        (threads, exact, precision),
        surroundings(x.size * weight.size),
    )
    return _gradients(recipe, _names(only), dy, x, weight)


def _arrays(dy: Any, x: Any, weight: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    weight = weight_array("weight", weight)
    return float_array("dy", dy, weight.dtype), float_array("x", x, weight.dtype), weight


@remembered
def _names(only: Any) -> tuple[str, ...]:
    """The gradients that `only` names, in the order of `Gradients`."""
    given = only if isinstance(only, list | tuple | set | frozenset) else [only]
    names = {one_of("only", ALL_GRADIENTS, name) for name in given}
    return tuple(name for name in ALL_GRADIENTS if name in names)


def _gradients(recipe: Recipe, names: tuple[str, ...], dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> Gradients:
    backward = backward_pass(recipe, names)
    arrays = [widened(array) for array in (dy, x, weight)]
    dtype = arrays[0].dtype
    results = [
        fresh_array(shape, dtype, [stride * dtype.itemsize for stride in strides])
        for shape, strides in backward.layouts(*arrays)
    ]
    if results:
        backward.executable.run(arrays, Into(results))
    release_if_large(x, dy)
    by_name = {name: narrowed(result, x.dtype) for name, result in zip(names, results)}
    return Gradients(*map(by_name.get, ALL_GRADIENTS))


class BackwardPass:
    """Some gradients of one layer. Its `executable` takes dy, x and the weight, and gives the gradients in `names`."""

    def __init__(self, recipe: Recipe, names: tuple[str, ...]) -> None:
        (layer,) = recipe.layers
        self._names = names
        self._is_ncx = ("data_format", "NCX") in layer.attributes
        self._forward = Stack(recipe.layers, recipe.settings)
        self.executable = Executable(
            _program_of(layer, names), recipe.settings, workspaces=shared_workspaces, class_ratio=NARROW
        )

    def layouts(self, dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> list[tuple[Shape, Shape]]:
        """Check the arguments, and give each gradient's shape and strides. Channels-last gives channels-last."""
        expected = self._forward.result_shape(x.shape, weight.shape)
        if dy.shape != expected:
            raise InvalidArgumentError(
                f"dy has shape {dy.shape}, but x {x.shape} and weight {weight.shape} give a result of shape {expected}."
            )
        layouts = {
            "x": layout_like(x, x.shape, self._is_ncx),
            "weight": layout_like(weight, weight.shape, True),
            "bias": ((expected[1 if self._is_ncx else -1],), (1,)),
        }
        return [layouts[name] for name in self._names]


backward_pass = lru_cache(maxsize=64)(BackwardPass)
"""Plans are kept for as many kinds of call as a whole network has."""


def layout_like(array: np.ndarray, shape: Shape, may_be_channels_last: bool) -> tuple[Shape, Shape]:
    """The shape with dense strides: channels-last where the array is so, and else row-major."""
    is_channels_last = may_be_channels_last and not array.flags.c_contiguous and array.strides[1] == array.itemsize
    return shape, dense_strides(shape, channels_last(array.ndim) if is_channels_last else None)


def _program_of(layer: StackLayer, names: tuple[str, ...]) -> Program:
    new_tensors = map(LogicalTensor, count())
    ops: list[Op] = []

    def append(kind: str, *inputs: LogicalTensor, **attributes: Any) -> LogicalTensor:
        result = next(new_tensors)
        ops.append(Op(len(ops), kind, inputs, [result], name=f"{layer.name}_grad", **attributes))
        return result

    dy, x, weight = (next(new_tensors) for _ in range(3))
    attributes = dict(layer.attributes)
    padding = dict(layer.padding)
    padded = append("WindowPad", x, **padding) if padding else x
    dx = append(f"{layer.kind}BackwardData", dy, weight, append("Shape", padded), **attributes)
    gradients = {
        "x": append("WindowPadBackward", dx, append("Shape", x), **padding) if padding else dx,
        "weight": append(f"{layer.kind}BackwardWeights", padded, dy, append("Shape", weight), **attributes),
        "bias": append("BiasAddBackward", dy, data_format=attributes["data_format"]),
    }
    program = Program.of(ops, [dy.id, x.id, weight.id], [gradients[name].id for name in names], {}).pruned()
    return replace(program, stated_shapes={weight.id: "fixed"})
