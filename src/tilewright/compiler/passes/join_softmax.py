"""Recognises a spelled-out Softmax or LogSoftmax. Whole, it is one kernel, which keeps log(1 + tiny) apart from 0."""

from tilewright.compiler.editor import Editor
from tilewright.compiler.matching import Apply, Reduced, Tensor
from tilewright.ops.softmax import LogSoftmax, SoftMax


def join_softmax(editor: Editor) -> None:
    x = Tensor()
    largest = Reduced("ReduceMax", x)
    shifted = Apply("Subtract", x, largest)
    powers = Apply("Exp", shifted)
    total = Reduced("ReduceSum", powers)
    softmax = Apply("Divide", powers, total)
    log_softmax = Apply("Subtract", shifted, Apply("Log", total))
    for match in editor.matches(softmax, log_softmax):
        axes = total.axes(match)
        if len(axes) == 1 and axes == largest.axes(match):
            kind = SoftMax if match.pattern is softmax else LogSoftmax
            editor.replace(match, kind(axis=axes[0]), [match[x]])
