"""Recognises (x - mean) / sqrt(variance + epsilon) where an exporter has spelled it out, so that it is one kernel."""

from tilewright.compiler.passes.matching import AnyOf, Apply, Emit, Match, Number, Reduced, Tensor, rewrite
from tilewright.compiler.program import Program
from tilewright.ops.normalisation import Standardise


def join_layer_norm(program: Program) -> Program:
    """The scale and the shift that follow it fuse as its epilogue."""
    x = Tensor()
    epsilon = Number()
    mean = Reduced("ReduceMean", x)
    centred = Apply("Subtract", x, mean)
    variance = Reduced("ReduceMean", AnyOf(Apply("Power", centred, 2.0), Apply("Multiply", centred, centred)))
    deviation = Apply("Sqrt", AnyOf(Apply("Add", variance, epsilon), variance))

    def standardise(match: Match) -> Emit | None:
        axes = mean.axes(match)
        if axes != variance.axes(match):
            return None
        return Emit(Standardise(epsilon=float(match.value(epsilon)) if epsilon in match else 0.0, axes=axes), match[x])

    return rewrite(program, (Apply("Divide", centred, deviation), standardise))
