"""What can be known of quantised tensors before any shape is: their types, scales and zero points."""

from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.jit import FLOAT32, UINT8
from tilewright.op import Op
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.movement.shapes import Identity, Reshaping
from tilewright.ops.movement.views import Slice, Split, StaticTranspose
from tilewright.ops.pooling import MaxPool
from tilewright.ops.quantisation import INT8, DequantizeLinear, FlipSign, LookUp, Quantiser, QuantizeLinear

SIGN_OFFSET = 128
"""What restating an int8 level as a uint8 one adds to it."""

_KEEPING_TYPE = (Concat, Identity, MaxPool, Reshaping, Slice, Split, StaticTranspose)
# A type is traced back through at most this many such ops, so that a long chain does not take quadratic time.
_MOST_STEPS = 32


class QuantiserParameters(NamedTuple):
    """The constant parameters of a whole tensor of 8-bit levels. The scale is positive, and the zero point a level."""

    scale: float
    zero: int
    dtype: np.dtype

    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.scale, FLOAT32), np.array(self.zero, self.dtype)


def parameters_of(editor: Editor, node: Node | None) -> QuantiserParameters | None:
    """The parameters of a quantiser between float32 and 8 bits, if one constant pair serves its whole tensor."""
    if node is None or not isinstance(node.operator, Quantiser) or node.operator.qtype == "per_channel":
        return None
    if isinstance(node.operator, DequantizeLinear) and node.operator.output_type != FLOAT32:
        return None
    scale = editor.constants.get(node.reads[1])
    zero = zero_point(editor, node)
    dtype = levels_type(editor, node)
    if scale is None or zero is None or dtype is None or (scale.size, zero.size, scale.dtype) != (1, 1, FLOAT32):
        return None
    if not 0 < scale.item() < np.inf or not are_levels(zero, dtype):
        return None
    return QuantiserParameters(scale.item(), zero.item(), dtype)


def zero_point(editor: Editor, quantiser: Node) -> np.ndarray | None:
    """The value of a quantiser's zero point, if that is constant."""
    return editor.constants.get(quantiser.reads[2]) if len(quantiser.reads) > 2 else np.array(0)


def are_levels(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `values` are integers that `dtype` can hold."""
    if values.dtype == dtype:
        return True
    limits = np.iinfo(dtype)
    return values.dtype.kind in "iu" and limits.min <= values.min(initial=0) and values.max(initial=0) <= limits.max


def levels_type(editor: Editor, quantiser: Node) -> np.dtype | None:
    """The type of a quantiser's levels, if that is known to be int8 or uint8, and nothing contradicts it."""
    operator = quantiser.operator
    x, _, *zero = quantiser.reads
    zero_types = [type_of(editor, tensor) for tensor in zero]
    if isinstance(operator, DequantizeLinear):
        clues = [type_of(editor, x), *zero_types] if operator.input_type is None else [operator.input_type]
    else:
        assert isinstance(operator, QuantizeLinear)
        clues = [operator.output_type] if operator.rounds_last else [operator.output_type, *zero_types]
        if not zero and operator.output_type is None:
            clues = [UINT8]
    known = {dtype for dtype in clues if dtype is not None}
    return known.pop() if known in ({INT8}, {UINT8}) else None


def type_of(editor: Editor, tensor: int) -> np.dtype | None:
    """The type of a constant, or of a quantiser's result, which may since have been pooled or reshaped."""
    for _ in range(_MOST_STEPS):
        if (keeping := editor.writer(tensor, _KEEPING_TYPE)) is None:
            break
        tensor = keeping.reads[0]
    if tensor in editor.constants:
        return editor.constants[tensor].dtype
    node = editor.writer(tensor)
    if node is not None and isinstance(node.operator, LookUp):
        return UINT8
    if node is not None and isinstance(node.operator, FlipSign):
        return node.operator.output_type
    return levels_type(editor, node) if node is not None and isinstance(node.operator, QuantizeLinear) else None


def flipped(editor: Editor, levels: int, dtype: np.dtype, ops: tuple[Op, ...]) -> int:
    """The `levels`, which have the other 8-bit type, as `dtype`. Two flips cancel."""
    earlier = editor.writer(levels, FlipSign)
    if earlier is not None and type_of(editor, levels) != dtype:
        return earlier.reads[0]
    return editor.add(FlipSign(output_type=dtype), [levels], ops)
