"""How each ONNX op is written in our ops."""

from tilewright.frontends.onnx.rules import arithmetic, indexing, layers, recurrent, shapes, statistics

RULES = arithmetic.RULES | indexing.RULES | layers.RULES | recurrent.RULES | shapes.RULES | statistics.RULES
