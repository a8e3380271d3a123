"""ONNX Runtime's second name for its compiled module."""

from typing import Any

from tilewright.onnxruntime import errors, real
from tilewright.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403

# The real package's tools import these from here. They convert weights or describe ops, and run no model.
_FOR_TOOLS = ("quantize_", "get_all_operator_schema", "get_all_opkernel_def", "get_shape_inference_function")


def __getattr__(name: str) -> Any:
    if name.startswith(_FOR_TOOLS) and (package := real.load()) is not None:
        return getattr(package.capi._pybind_state, name)
    raise errors.not_offered("onnxruntime.capi._pybind_state", name)
