"""What a step's ops and its algorithm are called in text and on the page."""

from tilewright.runtime.step import Step

# For ops from torch or the graph API. The other kinds have ONNX's name already, or have no twin in ONNX.
_ONNX_NAMES = {
    "AvgPool": "AveragePool",
    "BatchNormInference": "BatchNormalization",
    "BiasAdd": "Add",
    "Clamp": "Clip",
    "Convolution": "Conv",
    "Dequantize": "DequantizeLinear",
    "Divide": "Div",
    "DynamicDequantize": "DequantizeLinear",
    "DynamicQuantize": "QuantizeLinear",
    "GELU": "Gelu",
    "GlobalAvgPool": "GlobalAveragePool",
    "GreaterEqual": "GreaterOrEqual",
    "GroupNorm": "GroupNormalization",
    "InstanceNorm": "InstanceNormalization",
    "Interpolate": "Resize",
    "LayerNorm": "LayerNormalization",
    "LeakyReLU": "LeakyRelu",
    "LessEqual": "LessOrEqual",
    "Maximum": "Max",
    "Minimum": "Min",
    "Multiply": "Mul",
    "Negate": "Neg",
    "Power": "Pow",
    "PReLU": "PRelu",
    "Quantize": "QuantizeLinear",
    "ReLU": "Relu",
    "ReLU6": "Clip",
    "RMSNorm": "RMSNormalization",
    "Select": "Where",
    "SiLU": "Swish",
    "SoftMax": "Softmax",
    "SoftPlus": "Softplus",
    "StaticReshape": "Reshape",
    "StaticTranspose": "Transpose",
    "Subtract": "Sub",
    "ThresholdedReLU": "ThresholdedRelu",
    "TypeCast": "Cast",
}
_QUANTISERS = ("DequantizeLinear", "QuantizeLinear")


def op_names(step: Step) -> list[str]:
    """The step's ops by their ONNX names. Quantisers surround every op of a QDQ file, so they show only alone."""
    names = list(step.onnx_types) or [_ONNX_NAMES.get(kind, kind) for kind in step.ops]
    return [name for name in names if name not in _QUANTISERS] or names


def algorithm_name(step: Step) -> str:
    """The step's algorithm, with a mark if the step runs outside the kernels, in integers, or on narrow weights."""
    if step.is_host:
        return f"{step.algorithm} (host)"
    is_marked = "int" in step.precision or "weights" in step.precision
    return f"{step.algorithm} ({step.precision})" if is_marked else step.algorithm


def reason_for(step: Step) -> str:
    """Why the step has its algorithm. A reorder's reason lists the ops that it serves, by their ONNX names."""
    if step.ops == ("Reorder",) and step.reason.startswith("for "):
        return "for " + "+".join(op_names(Step(tuple(step.reason.removeprefix("for ").split("+")))))
    return step.reason
