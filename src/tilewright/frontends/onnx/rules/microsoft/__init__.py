"""The rules for the ops of the domain com.microsoft, which ONNX Runtime's optimisers and quantisers write."""

from tilewright.frontends.onnx.rules.microsoft import activations, attention, blocked_weights, fused, norms, quantised
from tilewright.frontends.onnx.rules.rule import Rule

DOMAIN = "com.microsoft"
RULES: dict[str, Rule] = {
    **activations.RULES,
    **attention.RULES,
    **fused.RULES,
    **norms.RULES,
    **blocked_weights.RULES,
    **quantised.RULES,
}
IN_DEFAULT_DOMAIN: dict[str, Rule] = {"SimplifiedLayerNormalization": norms.simplified_layer_norm}
"""The rules for ops that ONNX Runtime writes in ONNX's own domain, though the standard lacks them."""
