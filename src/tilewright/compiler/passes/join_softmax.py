"""Recognises a spelled-out Softmax or LogSoftmax. Whole, it is one kernel, which keeps log(1 + tiny) apart from 0."""

from tilewright.compiler.passes.matching import Match, replace_patterns
from tilewright.compiler.program import Program
from tilewright.ops.operator import Operator
from tilewright.ops.softmax import LogSoftmax, SoftMax


def join_softmax(program: Program) -> Program:
    """With d = x - max(x), they are exp(d) / sum(exp(d)) and d - log(sum(exp(d)))."""
    return replace_patterns(program, _find)


def _find(match: Match, tensor: int) -> tuple[Operator, int] | None:
    is_logarithm = match.peek(tensor, "Subtract") is not None
    last = match.take(tensor, "Subtract", "Divide")
    if last is None:
        return None
    first, total = last.reads
    if is_logarithm:
        if (logarithm := match.take(total, "Log")) is None:
            return None
        total = logarithm.reads[0]
    summed = match.reduction(total, "ReduceSum")
    powers = match.take(summed[0], "Exp") if summed else None
    shifted = match.take(powers.reads[0], "Subtract") if powers else None
    if summed is None or shifted is None or first != (shifted.outputs[0] if is_logarithm else summed[0]):
        return None
    (x, largest), axes = shifted.reads, summed[1]
    if len(axes) != 1 or match.reduction(largest, "ReduceMax") != (x, axes):
        return None
    return (LogSoftmax if is_logarithm else SoftMax)(axis=axes[0]), x
