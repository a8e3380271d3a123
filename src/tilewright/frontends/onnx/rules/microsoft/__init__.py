"""The rules for the ops of the domain com.microsoft, which ONNX Runtime's optimisers and quantisers write."""

from tilewright.frontends.onnx.rules.microsoft import (
    activations,
    attention,
    blocked_weights,
    fused,
    grouped_attention,
    norms,
    quantised,
    retired,
)
from tilewright.frontends.onnx.rules.rule import Rule

DOMAIN = "com.microsoft"
RULES: dict[str, Rule] = {
    **activations.RULES,
    **attention.RULES,
    **fused.RULES,
    **grouped_attention.RULES,
    **norms.RULES,
    **blocked_weights.RULES,
    **quantised.RULES,
}
IN_DEFAULT_DOMAIN: dict[str, Rule] = {"SimplifiedLayerNormalization": norms.simplified_layer_norm, **retired.RULES}
"""The rules for ops that ONNX Runtime has in ONNX's own domain, though the standard lacks them."""
