"""A short stack of convolutions as a program, and the rules for its arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.executable import Executable, Into
from tilewright.compiler.inference import Inference
from tilewright.compiler.program import Program
from tilewright.dtypes import computed_type, narrowed, widened
from tilewright.errors import InvalidArgumentError
from tilewright.jit import FLOAT32
from tilewright.layers.options import ACTIVATIONS, one_of
from tilewright.layers.padding import PaddingMode
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op
from tilewright.ops.attributes import checked
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Shape, addressable
from tilewright.runtime.machine import Replay
from tilewright.runtime.planner import Settings
from tilewright.runtime.workspace import Workspaces
from tilewright.sizes.classes import NARROW
from tilewright.sparse.weights import expanded, is_sparse
from tilewright.support.arrays import as_array

Attributes = tuple[tuple[str, Any], ...]
_PADDING_ATTRIBUTES = ("pads_begin", "pads_end", "auto_pad")
# One-shot calls share one arena, which saves the next call its page faults. After a call on more data, it is freed.
_MOST_KEPT_BYTES = 256 << 20
shared_workspaces = Workspaces()


class StackLayer(NamedTuple):
    """One convolution with its bias and activation, apart from the data."""

    kind: str
    name: str
    attributes: Attributes
    has_bias: bool
    activation: str | None
    padding: Attributes = ()
    """The attributes of a `WindowPad` that comes first. Empty where the convolution adds its own zeros."""
    has_weights: bool = True

    @classmethod
    def of(cls, kind: str, name: str, has_bias: bool, activation: str | None, **attributes: Any) -> "StackLayer":
        chosen = None if activation is None else ACTIVATIONS[one_of("activation", ACTIVATIONS, activation)]
        return cls(kind, name, tuple(attributes.items()), has_bias, chosen)

    def padded_by(self, padding_mode: Any, taps: Shape) -> "StackLayer":
        """This layer with the caller's `padding_mode`, for a kernel of the size `taps`."""
        mode = checked("padding_mode", PaddingMode, padding_mode)
        if mode == "zeros":
            return self
        own = dict(self.attributes)
        padding = {name: own.pop(name) for name in _PADDING_ATTRIBUTES if name in own}
        padding |= {name: own[name] for name in ("strides", "dilations", "data_format")}
        return self._replace(attributes=tuple(own.items()), padding=(("mode", mode), ("taps", taps), *padding.items()))


class Stack:
    """Layers in a row. Their weights and biases are the `constants`, or else follow the input in each run."""

    def __init__(
        self,
        layers: Sequence[StackLayer],
        settings: Settings,
        constants: Sequence[np.ndarray] = (),
        workspaces: Workspaces | None = None,
    ) -> None:
        self._is_ncx = ("data_format", "NCX") in layers[0].attributes
        self.program = program = _program_of(layers, constants)
        self.result_shape = lru_cache(maxsize=64)(partial(_result_shape, program))
        self._any_layout = Executable(program, settings, any_layout=True, workspaces=workspaces, class_ratio=NARROW)
        if self._is_ncx and [layer.kind for layer in layers] == ["Convolution"]:
            on_planes = layers[0]._replace(attributes=(*layers[0].attributes, ("planes", True)))
            program = _program_of([on_planes], constants)
        self._contiguous = Executable(program, settings, workspaces=workspaces, class_ratio=NARROW)

    def executable(self, x: np.ndarray) -> Executable:
        """The executable for the layout of `x`. A channels-last NCX input gives such a result; others, a dense one."""
        is_channels_last = self._is_ncx and not x.flags.c_contiguous and x.ndim > 2 and x.strides[1] == x.itemsize
        return self._any_layout if is_channels_last else self._contiguous

    def run(self, arrays: Sequence[np.ndarray], out: Any = None) -> np.ndarray:
        """Run on the input and any parameters, which all have one element type. `out` is the caller's keyword."""
        x = arrays[0]
        if out is not None:
            out = checked_out(out, self.result_shape(*[array.shape for array in arrays]), x.dtype)
            if is_written_directly(out, arrays):
                return self.executable(x).run(arrays, Into([out]))[0]
            out[...] = self.run(arrays)
            return out
        if x.dtype is FLOAT32:
            return self.executable(x).run(arrays)[0]
        (result,) = self.executable(x).run([widened(array) for array in arrays])
        return narrowed(result, x.dtype)

    def replay(self, arrays: Sequence[np.ndarray], result: np.ndarray) -> Replay | None:
        """A replay of the run that gave `result`, unless that run converted an array or chose the result's layout."""
        is_as_given = computed_type(result.dtype) == result.dtype and all(addressable(x) is x for x in arrays)
        has_fixed_layout = self.executable(arrays[0]) is self._contiguous
        return Replay(self._contiguous, arrays, result) if is_as_given and has_fixed_layout else None


def _program_of(layers: Sequence[StackLayer], constants: Sequence[np.ndarray]) -> Program:
    new_tensors = map(LogicalTensor, count())
    first = latest = next(new_tensors)
    ops: list[Op] = []

    def append(kind: str, name: str, inputs: list[LogicalTensor], attributes: Attributes = ()) -> LogicalTensor:
        result = next(new_tensors)
        ops.append(Op(len(ops), kind, inputs, [result], name=name, **dict(attributes)))
        return result

    parameter_ids = []
    for layer in layers:
        parameters = [next(new_tensors) for _ in range(layer.has_weights + layer.has_bias)]
        parameter_ids += [tensor.id for tensor in parameters]
        if layer.padding:
            latest = append("WindowPad", layer.name, [latest], layer.padding)
        latest = append(layer.kind, layer.name, [latest, *parameters], layer.attributes)
        if layer.activation:
            latest = append(layer.activation, layer.name, [latest])
    input_ids = [first.id] if constants else [first.id, *parameter_ids]
    program = Program.of(ops, input_ids, [latest.id], dict(zip(parameter_ids, constants)))
    return replace(program, stated_shapes=dict.fromkeys(input_ids[1:], "fixed"))


def _result_shape(program: Program, *shapes: Shape) -> Shape:
    dtype = next((constant.dtype for constant in program.constants.values()), FLOAT32)
    inputs = {tensor: Spec(dtype, shape) for tensor, shape in zip(program.inputs, shapes)}
    return Inference(program).specs(inputs)[program.outputs[0]].shape


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a `Stack` is made from. `recipe_of` gives equal ones as one object, which is quick to hash."""

    layers: tuple[StackLayer, ...]
    settings: Settings
    reads_values: bool
    """Whether the plan depends on the weights' values, so that none can be kept for the next call."""

    def run(self, arrays: Sequence[np.ndarray], out: Any = None) -> np.ndarray:
        """As `Stack.run`, where the parameters follow the input."""
        if self.reads_values:
            return Stack(self.layers, self.settings, [widened(array).copy() for array in arrays[1:]]).run(
                arrays[:1], out
            )
        result = shared_stack(self).run(arrays, out)
        release_if_large(arrays[0], result)
        return result


def release_if_large(x: np.ndarray, y: np.ndarray) -> None:
    """Free the shared arena after a call on a large input `x` and result `y`, or their gradients."""
    if x.nbytes + y.nbytes > _MOST_KEPT_BYTES:
        shared_workspaces.release()


@lru_cache(maxsize=256)
def recipe_of(layers: tuple[StackLayer, ...], settings: Settings) -> Recipe:
    return Recipe(layers, settings, ("algorithm", "pruned") in layers[0].attributes)


@lru_cache(maxsize=64)
def shared_stack(recipe: Recipe) -> Stack:
    """Plans are kept for one-shot calls too: for as many kinds of call as a whole network has."""
    return Stack(recipe.layers, recipe.settings, workspaces=shared_workspaces)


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
    """`float_array` for weights or a bias, which may be a sparse tensor or an `nn.Parameter`."""
    if type(value) is not np.ndarray:
        if getattr(value, "requires_grad", False):
            value = value.detach()
        if is_sparse(value):
            value = expanded(value)
    return float_array(name, value, dtype)


def checked_out(out: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The caller's `out`, which must be able to take a result of this shape and type."""
    if not isinstance(out, np.ndarray):
        raise InvalidArgumentError(f"out is a {type(out).__name__}, but must be a NumPy array.")
    if out.shape != shape or out.dtype != dtype:
        raise InvalidArgumentError(f"out is {out.dtype} of shape {out.shape}, but the result is {dtype} of {shape}.")
    if not out.flags.writeable:
        raise InvalidArgumentError("out is read-only, but the result must be written to it.")
    return out


def is_written_directly(out: np.ndarray, inputs: Sequence[np.ndarray]) -> bool:
    """Whether kernels can write `out` where it lies, while they read the `inputs`."""
    is_addressable = out.flags.aligned and computed_type(out.dtype) == out.dtype
    return is_addressable and not any(np.may_share_memory(out, array) for array in inputs)
