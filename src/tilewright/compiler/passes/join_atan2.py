"""Recognises atan2 where an exporter has spelled it out, because ONNX lacks it.

PyTorch's exporters write atan(y / x), and where x < 0 they add pi if y > 0, or else subtract it. Read literally, that
is NaN at the origin and -pi on the negative real axis. The model's own atan2 gave 0 and pi there, and so does the op.
"""

import math

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.matching import Apply, Constant, Tensor
from tilewright.ops.operator import KINDS

# A constant may be wider than it was written: the older exporter casts a float32, and 16-bit floats are widened.
_ROUNDINGS_OF_PI = {float(dtype(math.pi)) for dtype in (np.float16, np.float32, np.float64)}


def join_atan2(editor: Editor) -> None:
    y = Tensor()
    x = Tensor()
    # An exporter may reuse these for any other part of the model that computes the same.
    angle = Apply("Atan", Apply("Divide", y, x, shared=True), shared=True)
    is_above = Apply("Greater", y, 0.0, shared=True)
    is_left = Apply("Less", x, 0.0, shared=True)
    opposite = Apply(
        "Select", is_above, Apply("Add", angle, Constant(_is_pi)), Apply("Subtract", angle, Constant(_is_pi))
    )
    for match in editor.matches(Apply("Select", is_left, opposite, angle)):
        editor.replace(match, KINDS["Atan2"](), [match[y], match[x]])


def _is_pi(value: np.ndarray) -> bool:
    return value.ndim == 0 and value.item() in _ROUNDINGS_OF_PI
