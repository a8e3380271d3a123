"""Recognises (x - mean) / sqrt(variance + epsilon) where an exporter has spelled it out, so that it is one kernel."""

from tilewright.compiler.editor import Editor
from tilewright.compiler.matching import AnyOf, Apply, Number, Reduced, Tensor
from tilewright.ops.normalisation import Standardise


def join_layer_norm(editor: Editor) -> None:
    """The scale and the shift that follow are left to fuse as the kernel's epilogue."""
    x = Tensor()
    epsilon = Number()
    mean = Reduced("ReduceMean", x)
    centred = Apply("Subtract", x, mean)
    variance = Reduced("ReduceMean", AnyOf(Apply("Power", centred, 2.0), Apply("Multiply", centred, centred)))
    deviation = Apply("Sqrt", AnyOf(Apply("Add", variance, epsilon), variance))
    for match in editor.matches(Apply("Divide", centred, deviation)):
        axes = mean.axes(match)
        if axes == variance.axes(match):
            added = float(match.value(epsilon)) if epsilon in match else 0.0
            editor.replace(match, Standardise(epsilon=added, axes=axes), [match[x]])
