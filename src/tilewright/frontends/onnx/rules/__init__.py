"""How each ONNX op is written in our ops."""

from tilewright.frontends.onnx.rules import arithmetic, layers, shapes, statistics

RULES = arithmetic.RULES | layers.RULES | shapes.RULES | statistics.RULES
