"""How each ONNX op is written in our ops."""

from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.functions import STANDARD_DOMAINS
from tilewright.frontends.onnx.rules import (
    arithmetic,
    decoders,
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

# By the heading that each has in the manual's list of ops.
FAMILIES = {
    "Convolutions, pools and products": layers.RULES,
    "Reductions, normalisations and softmaxes": statistics.RULES,
    "Recurrent layers": recurrent.RULES,
    "Decoders": decoders.RULES,
    "Elementwise ops and casts": arithmetic.RULES,
    "Quantised ops": quantisation.RULES,
    "Constants, shapes and resizing": shapes.RULES,
    "Indexing, selection and patterns": indexing.RULES,
    "Sampling, folding and Fourier transforms": sampling.RULES,
    "Sequences and optionals": sequences.RULES,
}
RULES = {name: rule for family in FAMILIES.values() for name, rule in family.items()}


def rule_for(node: Message) -> Rule | None:
    if node.domain == microsoft.DOMAIN:
        return microsoft.RULES.get(node.op_type)
    if node.domain in STANDARD_DOMAINS:
        return RULES.get(node.op_type) or microsoft.IN_DEFAULT_DOMAIN.get(node.op_type)
    return None
