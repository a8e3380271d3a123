"""Splits a Resize whose scales are data, so that it is planned for a class of sizes and not for each scale."""

from tilewright.compiler.editor import Editor
from tilewright.compiler.known_values import known_values
from tilewright.compiler.program import Node
from tilewright.ops.sampling.computed_scales import ResizeByData, ScaledSizes
from tilewright.ops.sampling.resize import Resize


def split_resizes(editor: Editor) -> None:
    if not any(_computed_scales(editor, node) is not None for node in editor.nodes(Resize)):
        return
    known = known_values(editor.program())
    for node in editor.visit(Resize):
        assert isinstance(node.operator, Resize)
        x = node.reads[0]
        scales = _computed_scales(editor, node)
        if scales is not None and scales not in known:
            sizes = editor.add(ScaledSizes(axes=node.operator.axes), [x, scales], node.ops)
            editor.replace(node, ResizeByData(**vars(node.operator)), [x, sizes, scales])


def _computed_scales(editor: Editor, node: Node) -> int | None:
    """The node's scales, if they are no constant and alone set its sizes. A crop or antialiasing needs their values."""
    resize = node.operator
    if type(resize) is not Resize or resize.crops or resize.antialias:
        return None
    scales, sizes = (*node.inputs, None, None, None)[2:4]
    has_sizes = sizes is not None and (sizes not in editor.constants or editor.constants[sizes].size > 0)
    return None if has_sizes or scales in editor.constants else scales
