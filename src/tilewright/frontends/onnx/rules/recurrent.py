"""The rules for recurrent layers."""

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.rules.rule import Rule
from tilewright.logical_tensor import LogicalTensor


def _recurrent(kind: str, outputs: int, *flags: str, **fixed: bool) -> Rule:
    def translate(node: OnnxNode) -> list[LogicalTensor]:
        return node.op_with_outputs(
            kind,
            node.inputs,
            outputs,
            hidden_size=node.get("hidden_size", int, None),
            direction=node.get("direction", str, "forward"),
            batch_first=node.get("layout", int, 0) != 0,
            clip=node.get("clip", float, None),
            **{name: node.get(name, tuple, ()) for name in ("activations", "activation_alpha", "activation_beta")},
            **{name: node.get(name, int, 0) != 0 for name in flags},
            **fixed,
        )

    return translate


dynamic_lstm = _recurrent("LSTM", 3, "input_forget", may_quantise=True)

RULES: dict[str, Rule] = {
    "GRU": _recurrent("GRU", 2, "linear_before_reset"),
    "LSTM": _recurrent("LSTM", 3, "input_forget"),
    "RNN": _recurrent("RNN", 2),
}
