"""How each ONNX op is written in our ops."""

from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.functions import STANDARD_DOMAINS
from tilewright.frontends.onnx.rules import (
    arithmetic,
    indexing,
    layers,
    microsoft,
    quantisation,
    recurrent,
    sampling,
    sequences,
    shapes,
    statistics,
)
from tilewright.frontends.onnx.rules.rule import Rule

RULES = (
    arithmetic.RULES
    | indexing.RULES
    | layers.RULES
    | quantisation.RULES
    | recurrent.RULES
    | sampling.RULES
    | sequences.RULES
    | shapes.RULES
    | statistics.RULES
)


def rule_for(node: Message) -> Rule | None:
    if node.domain == microsoft.DOMAIN:
        return microsoft.RULES.get(node.op_type)
    if node.domain in STANDARD_DOMAINS:
        return RULES.get(node.op_type) or microsoft.IN_DEFAULT_DOMAIN.get(node.op_type)
    return None
