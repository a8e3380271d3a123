"""The inner modules of ONNX Runtime that programs import from, mostly for its exceptions."""

from tilewright.onnxruntime.capi import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state
from tilewright.onnxruntime.errors import refuser

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
__getattr__ = refuser("onnxruntime.capi")
