"""The rules for the ops of the domain com.microsoft, which ONNX Runtime's optimisers and quantisers write."""

from tilewright.frontends.onnx.rules.microsoft import activations
from tilewright.frontends.onnx.rules.rule import Rule

DOMAIN = "com.microsoft"
RULES: dict[str, Rule] = {
    **activations.RULES,
}
