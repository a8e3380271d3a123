"""Recognises activations that an exporter has spelled out. Whole, they take fewer instructions, and always fuse."""

import math

from tilewright.compiler.passes.matching import AnyOf, Apply, Emit, Pattern, Tensor, rewrite, times
from tilewright.compiler.program import Program
from tilewright.ops.operator import KINDS

_QUICK_GELU_SLOPE = 1.702


def join_activations(program: Program) -> Program:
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
    return rewrite(
        program,
        (_product(x, one_plus_erf, 0.5), lambda match: Emit(KINDS["GELU"](), match[x])),
        (_product(x, clipped, 1 / 6), lambda match: Emit(KINDS["HardSwish"](), match[x])),
        (silu, lambda match: Emit(KINDS["SiLU"](), match[x])),
        (quick_gelu, lambda match: Emit(KINDS["Swish"](alpha=_QUICK_GELU_SLOPE), match[x])),
        (mish, lambda match: Emit(KINDS["Mish"](), match[x])),
    )


def _product(x: Pattern, gate: Pattern, factor: float) -> Pattern:
    """x * gate * factor, in any order."""
    return AnyOf(
        times(Apply("Multiply", x, gate), factor),
        Apply("Multiply", gate, times(x, factor)),
        Apply("Multiply", times(gate, factor), x),
    )
