"""Recognises (x - mean) / sqrt(variance + epsilon) where an exporter has spelled it out, so that it is one kernel."""

from tilewright.compiler.passes.matching import Match, replace_patterns
from tilewright.compiler.program import Program
from tilewright.ops.normalisation import Standardise
from tilewright.ops.operator import Operator


def join_layer_norm(program: Program) -> Program:
    """The scale and the shift that follow it fuse as its epilogue."""
    return replace_patterns(program, _find)


def _find(match: Match, tensor: int) -> tuple[Operator, int] | None:
    divide = match.take(tensor, "Divide")
    centred, root = (
        (match.take(divide.reads[0], "Subtract"), match.take(divide.reads[1], "Sqrt")) if divide else (None, None)
    )
    if centred is None or root is None:
        return None
    variance, epsilon = match.plus(root.reads[0])
    first, second = match.reduction(centred.reads[1], "ReduceMean"), match.reduction(variance, "ReduceMean")
    if first is None or second is None or first != (centred.reads[0], second[1]):
        return None
    square, difference = match.take(second[0], "Power", "Multiply"), centred.outputs[0]
    if square is None or square.reads[0] != difference:
        return None
    is_square = match.number(square.reads[1]) == 2 if match.peek(second[0], "Power") else square.reads[1] == difference
    return (Standardise(epsilon=epsilon, axes=first[1]), first[0]) if is_square else None
