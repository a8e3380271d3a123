"""Lets a quantised network's first layer quantise its own input, on the way into its scratch."""

import math

from tilewright.compiler.editor import Editor
from tilewright.kernels.elementwise.interleave import FEW
from tilewright.ops.checks import image_order
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.integer_products import IntegerConvolution, QuantisingConvolution
from tilewright.ops.quantisation import FlipSign, QuantizeLinear
from tilewright.sizes.size import is_open


def quantise_in_stems(editor: Editor) -> None:
    for node in editor.visit(IntegerConvolution):
        layer = node.operator
        levels, weights, zero_point = node.reads[:3]
        quantiser = editor.writer(levels)
        if type(layer) is not IntegerConvolution or quantiser is None or editor.use_count(levels) != 1:
            continue
        if not isinstance(quantiser.operator, QuantizeLinear | FlipSign):
            continue
        x, *numbers = quantiser.reads
        specs = [editor.specs[tensor] for tensor in quantiser.reads]
        # After another op, the quantiser is that op's epilogue, which stores a quarter of the bytes.
        source = editor.writer(x)
        if source is not None and (isinstance(source.operator, Elementwise) or source.operator.takes_epilogue):
            continue
        channels = specs[0].shape[image_order(layer.data_format, specs[0].shape)[-1]]
        is_image = specs[0].rank == 4 and not is_open(channels) and channels <= FEW
        is_per_tensor = all(math.prod(spec.shape) == 1 for spec in specs[1:])
        if is_image and is_per_tensor and not layer.could_overflow(specs[0], editor.specs[weights]):
            joined = QuantisingConvolution(**vars(layer), quantiser=quantiser.operator.formula(*specs))
            editor.add(joined, [x, weights, zero_point, *numbers], quantiser.ops + node.ops, node.outputs[0])
