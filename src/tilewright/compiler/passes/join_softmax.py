"""Recognises a spelled-out Softmax or LogSoftmax. Whole, it is one kernel, which keeps log(1 + tiny) apart from 0."""

from functools import partial

from tilewright.compiler.passes.matching import Apply, Emit, Match, Reduced, Tensor, rewrite
from tilewright.compiler.program import Program
from tilewright.ops.softmax import LogSoftmax, RowWise, SoftMax


def join_softmax(program: Program) -> Program:
    x = Tensor()
    largest = Reduced("ReduceMax", x)
    shifted = Apply("Subtract", x, largest)
    powers = Apply("Exp", shifted)
    total = Reduced("ReduceSum", powers)

    def join(kind: type[RowWise], match: Match) -> Emit | None:
        axes = total.axes(match)
        return Emit(kind(axis=axes[0]), match[x]) if len(axes) == 1 and axes == largest.axes(match) else None

    return rewrite(
        program,
        (Apply("Divide", powers, total), partial(join, SoftMax)),
        (Apply("Subtract", shifted, Apply("Log", total)), partial(join, LogSoftmax)),
    )
