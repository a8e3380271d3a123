"""A short stack of convolutions as a program, and the rules for its arrays."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.executable import Executable
from tilewright.compiler.program import Program
from tilewright.dtypes import computed_type, narrowed, widened
from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32
from tilewright.layers.options import ACTIVATIONS, one_of
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op
from tilewright.runtime.planner import Settings
from tilewright.sizes.classes import NARROW
from tilewright.sparse.weights import expanded, is_sparse
from tilewright.support.arrays import as_array


class StackLayer(NamedTuple):
    """One convolution with its bias and activation, apart from the data."""

    kind: str
    name: str
    attributes: tuple[tuple[str, Any], ...]
    has_bias: bool
    activation: str | None

    @classmethod
    def of(cls, kind: str, name: str, has_bias: bool, activation: str | None, **attributes: Any) -> "StackLayer":
        chosen = None if activation is None else ACTIVATIONS[one_of("activation", ACTIVATIONS, activation)]
        return cls(kind, name, tuple(attributes.items()), has_bias, chosen)


class Stack:
    """Layers in a row. Their weights and biases are the `constants`, or else follow the input in each run."""

    def __init__(self, layers: Sequence[StackLayer], settings: Settings, constants: Sequence[np.ndarray] = ()) -> None:
        self._is_ncx = ("data_format", "NCX") in layers[0].attributes
        self.program = program = _program_of(layers, constants)
        self._any_layout = Executable(program, settings, any_layout=True, class_ratio=NARROW)
        if self._is_ncx and [layer.kind for layer in layers] == ["Convolution"]:
            on_planes = layers[0]._replace(attributes=(*layers[0].attributes, ("planes", True)))
            program = _program_of([on_planes], constants)
        self._contiguous = Executable(program, settings, class_ratio=NARROW)

    def executable(self, x: np.ndarray) -> Executable:
        """The executable for the layout of `x`. A channels-last NCX input gives such a result; others, a dense one."""
        is_channels_last = self._is_ncx and x.ndim > 2 and x.strides[1] == x.itemsize and not x.flags.c_contiguous
        return self._any_layout if is_channels_last else self._contiguous

    def __call__(self, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
        """Run the stack. All the arrays must have the same element type."""
        if x.dtype is FLOAT32:
            return self.executable(x).run((x, *parameters))[0]
        (result,) = self.executable(x).run([widened(array) for array in (x, *parameters)])
        return narrowed(result, x.dtype)


def _program_of(layers: Sequence[StackLayer], constants: Sequence[np.ndarray]) -> Program:
    new_tensors = map(LogicalTensor, count())
    first = latest = next(new_tensors)
    ops: list[Op] = []
    parameter_ids = []
    for kind, name, attributes, has_bias, activation in layers:
        parameters = [next(new_tensors) for _ in range(2 if has_bias else 1)]
        parameter_ids += [tensor.id for tensor in parameters]
        x = latest
        latest = next(new_tensors)
        ops.append(Op(len(ops), kind, [x, *parameters], [latest], name=name, **dict(attributes)))
        if activation:
            x = latest
            latest = next(new_tensors)
            ops.append(Op(len(ops), activation, [x], [latest], name=name))
    input_ids = [first.id] if constants else [first.id, *parameter_ids]
    program = Program.of(ops, input_ids, [latest.id], dict(zip(parameter_ids, constants)))
    return replace(program, stated_shapes=dict.fromkeys(input_ids[1:], "fixed"))


# Plans and arenas are kept for one-shot calls too, but only for the latest few kinds of call.
shared_stack = lru_cache(maxsize=8)(Stack)


def float_array(name: str, value: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """An argument as an array of floats, checked. If the layer's `dtype` is given, the array must have it."""
    if type(value) is np.ndarray and value.dtype is FLOAT32 and (dtype is None or dtype is FLOAT32):
        return value
    array = as_array(value, name, dtype)
    if computed_type(array.dtype) not in (np.float32, np.float64):
        raise InvalidArgumentError(
            f"{name} has dtype {array.dtype}, but must be float32, float64, float16 or bfloat16."
        )
    if dtype is not None and array.dtype != dtype:
        raise InvalidArgumentError(
            f"{name} has dtype {array.dtype}, but the weight has {dtype}. They must be the same."
        )
    return array


def weight_array(name: str, value: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """`float_array` for weights, which may be a sparse tensor."""
    return float_array(name, expanded(value) if is_sparse(value) else value, dtype)


def spatial_rank(name: str, weight: np.ndarray) -> int:
    if not 3 <= weight.ndim <= 5:
        raise InvalidArgumentError(
            f"{name} has shape {weight.shape}, but needs 2 channel axes and 1 to 3 spatial ones."
        )
    return weight.ndim - 2
