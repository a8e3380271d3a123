"""The inner modules of ONNX Runtime that programs import from, mostly for its exceptions."""

from tilewright.onnxruntime.capi import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state
from tilewright.onnxruntime.installation import submodule_getter

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
__getattr__ = submodule_getter("onnxruntime.capi")
