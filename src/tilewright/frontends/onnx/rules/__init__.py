"""How each ONNX op is written in our ops."""

from tilewright.frontends.onnx.rules import arithmetic, layers, shapes

RULES = arithmetic.RULES | layers.RULES | shapes.RULES
