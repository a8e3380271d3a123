"""ONNX Runtime's second name for its compiled module."""

from tilewright.onnxruntime import errors
from tilewright.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403

__getattr__ = errors.refuser("onnxruntime.capi._pybind_state")
