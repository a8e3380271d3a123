"""The refusal of a model that has ops with no rule: it lists them, and says what to do next."""

from collections import Counter

from tilewright.errors import UnsupportedError

# By the start of an op's full name. The first that fits is taken.
_NEXT_STEPS = {
    "com.microsoft.nchwc.": (
        "ONNX Runtime saved this file in the memory layout of one CPU. Use the original model, or save it at the level "
        "ORT_ENABLE_EXTENDED."
    ),
    "com.microsoft.": "If one of ONNX Runtime's tools wrote this file, use the model that it was made from.",
    "ai.onnx.ml.": "Run classical models, such as trees and linear classifiers, on ONNX Runtime.",
    "org.pytorch.": "Export the module with torch.onnx.export(dynamo=True), or run it with torch.compile.",
    "": (
        "Export the model without them, or load the part before them by naming its last tensors as the outputs. "
        "docs/ops.md lists the ops that load."
    ),
}


def missing_ops_error(times: Counter[str]) -> UnsupportedError:
    """The error for the ops in `times`, which counts their nodes. Names outside ONNX's domain start with theirs."""
    listing = ", ".join(f"{name} ({count} times)" if count > 1 else name for name, count in times.items())
    step = next(step for start, step in _NEXT_STEPS.items() if any(name.startswith(start) for name in times))
    return UnsupportedError(f"these ops are not supported: {listing}. {step}")
