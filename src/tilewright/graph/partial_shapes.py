"""What is certain about an op's output dims while some of its inputs' dims are unknown.

The ops' own shape rules take only known sizes. So each family says here which output axes the unknown sizes cannot
reach, and the rule supplies the sizes of those. Whatever is left unknown is checked when the sizes arrive.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.compiler.program import Node
from tilewright.errors import Error, InvalidArgumentError
from tilewright.logical_tensor import Dims, known
from tilewright.ops.checks import image_order
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Spec, as_list
from tilewright.runtime.array import Shape

# Wider than any window, and a multiple of every number up to 16, so that a rule has no cause to refuse it.
_STAND_IN = 720720

_INPUT_AXIS = {"OIX": 1, "IOX": 0, "XIO": -2, "XOI": -1}
"""Where each format of weights has the input channels."""

_Rule = Callable[[Any, Sequence[Dims | None]], Dims | None]


def partial_dims(node: Node, inputs: Sequence[Dims | None]) -> list[Dims | None]:
    """The dims of each of the node's outputs."""
    rule = _RULES.get(node.ops[0].kind, _like_first if isinstance(node.operator, Elementwise) else None)
    return [rule(node.operator, inputs) if rule else None, *[None] * (len(node.outputs) - 1)]


def _like_first(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    return inputs[0]


def _broadcast(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    shapes = [dims for dims in inputs if dims is not None]
    if len(shapes) < len(inputs):
        return None
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(dims)) + dims for dims in shapes)):
        settled = set(sizes) - {1, None}
        if len(settled) > 1:
            raise InvalidArgumentError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast.")
        if settled:
            result.append(settled.pop())
        else:
            result.append(None if None in sizes else 1)
    return tuple(result)


def _concat(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    shapes = [dims for dims in inputs if dims is not None]
    if len(set(map(len, shapes))) != 1 or not -len(shapes[0]) <= operator.axis < len(shapes[0]):
        return None
    result = [next((size for size in sizes if size is not None), None) for sizes in zip(*shapes)]
    lengths = known(tuple(dims and dims[operator.axis] for dims in inputs))  # type: ignore[misc]
    result[operator.axis] = None if lengths is None else sum(lengths)
    return tuple(result)


def _matmul(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    a, b = inputs[:2]
    if not a or not b:
        return None
    rows = (a[-1 if operator.transpose_a else -2],) if len(a) > 1 else ()
    columns = (b[-2 if operator.transpose_b else -1],) if len(b) > 1 else ()
    return (*(_broadcast(operator, [a[:-2], b[:-2]]) or ()), *rows, *columns)


def _reshape(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    x = inputs[0]
    asked = operator.shape
    copied = {axis for axis, size in enumerate(asked) if size == 0 and operator.special_zero}
    if x is not None and all(size is not None or axis in copied for axis, size in enumerate(x)):
        if (shape := _probe(operator, _filled(x))) is not None:
            return tuple(x[axis] if axis in copied else size for axis, size in enumerate(shape))
    return tuple(None if size < 0 or axis in copied else size for axis, size in enumerate(asked))


def _moves_axes(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    """Each output size is an input size or 1, so two stand-ins tell which of them are unknown."""
    if inputs[0] is None or len(inputs) > 1:
        return None
    first, second = (_probe(operator, _filled(inputs[0], size)) for size in (2, 3))
    return None if first is None or second is None else tuple(a if a == b else None for a, b in zip(first, second))


def _image(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    """Each output axis follows from the same axis of the input."""
    x = inputs[0]
    if x is None or len(x) < 3:
        return None
    batch, *space, channels = image_order(operator.data_format, _filled(x))
    shape = _probe(operator, _filled(x)) if len(inputs) == 1 else None
    settled = space if getattr(operator, "sizes", None) else []
    if shape is None:
        return tuple(size if axis in (batch, channels) else None for axis, size in enumerate(x))
    return tuple(size if x[axis] is not None or axis in settled else None for axis, size in enumerate(shape))


def _convolution(operator: Any, inputs: Sequence[Dims | None]) -> Dims | None:
    """The output's channels follow from the weights, and each other axis from the same axis of the input."""
    weights = known(inputs[1])
    x = (None,) * len(inputs[1]) if inputs[0] is None and inputs[1] is not None else inputs[0]
    if x is None or len(x) < 3:
        return None
    sizes = list(_filled(x))
    axis = image_order(operator.data_format, _filled(x))[-1]
    shape = None
    if weights is not None and len(weights) == len(x):
        form = operator.weights_format
        per_group = weights[_INPUT_AXIS[form]]
        needed = per_group * operator.groups if form in ("XIO", "OIX") else per_group
        if x[axis] not in (None, needed):
            raise InvalidArgumentError(
                f"the input has {x[axis]} channels, but weights {weights} with groups={operator.groups} need {needed}."
            )
        sizes[axis] = needed
        shape = _probe(operator, tuple(sizes), weights)
    if shape is None:
        return (x[0], *[None] * (len(x) - 1))
    return tuple(size if x[place] is not None or place == axis else None for place, size in enumerate(shape))


def _filled(dims: Dims, stand_in: int = _STAND_IN) -> Shape:
    return tuple(stand_in if size is None else size for size in dims)


def _probe(operator: Any, *shapes: Shape) -> Shape | None:
    try:
        return as_list(operator.infer(*(Spec(np.dtype(np.float32), shape) for shape in shapes)))[0].shape
    except Error:
        return None


_FAMILIES: dict[_Rule, str] = {
    _broadcast: "Add Subtract Multiply Divide Maximum Minimum SquaredDifference GreaterEqual Select",
    _like_first: "GroupNorm LayerNorm RMSNorm SoftMax LogSoftmax Reorder "
    "Quantize Dequantize DynamicQuantize DynamicDequantize",
    _concat: "Concat",
    _matmul: "MatMul",
    _reshape: "StaticReshape",
    _moves_axes: "StaticTranspose ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    _image: "AvgPool MaxPool Interpolate",
    _convolution: "Convolution ConvTranspose",
}
_RULES = {kind: rule for rule, kinds in _FAMILIES.items() for kind in kinds.split()}
"""The other elementwise kinds keep the dims of their first input."""
