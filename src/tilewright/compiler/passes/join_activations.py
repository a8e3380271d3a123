"""Recognises activations that an exporter has spelled out. Whole, they take fewer instructions, and always fuse."""

import math
from collections.abc import Callable
from functools import partial

from tilewright.compiler.editor import Editor
from tilewright.compiler.matching import AnyOf, Apply, Pattern, Tensor, times
from tilewright.ops.operator import KINDS, Operator

_QUICK_GELU_SLOPE = 1.702


def join_activations(editor: Editor) -> None:
    x = Tensor()
    one_plus_erf = Apply("Add", Apply("Erf", times(x, math.sqrt(0.5))), 1.0)
    shifted = Apply("Add", x, 3.0)
    clipped = AnyOf(
        Apply("Clip", shifted, 0.0, 6.0),
        Apply("Clamp", shifted, where=lambda clamp: (clamp.min, clamp.max) == (0, 6)),
    )
    silu = Apply("Multiply", x, Apply("Sigmoid", x))
    quick_gelu = Apply("Multiply", x, Apply("Sigmoid", times(x, _QUICK_GELU_SLOPE)))
    mish = Apply("Multiply", x, Apply("Tanh", Apply("SoftPlus", x, where=lambda softplus: softplus.beta == 1)))
    activations: dict[Pattern, Callable[[], Operator]] = {
        _product(x, one_plus_erf, 0.5): KINDS["GELU"],
        _product(x, clipped, 1 / 6): KINDS["HardSwish"],
        silu: KINDS["SiLU"],
        quick_gelu: partial(KINDS["Swish"], alpha=_QUICK_GELU_SLOPE),
        mish: KINDS["Mish"],
    }
    for match in editor.matches(*activations):
        editor.replace(match, activations[match.pattern](), [match[x]])


def _product(x: Pattern, gate: Pattern, factor: float) -> Pattern:
    """x * gate * factor, in any order."""
    return AnyOf(
        times(Apply("Multiply", x, gate), factor),
        Apply("Multiply", gate, times(x, factor)),
        Apply("Multiply", times(gate, factor), x),
    )
