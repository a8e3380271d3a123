"""The module in which ONNX Runtime defines its session."""

from tilewright.onnxruntime.errors import refuser
from tilewright.onnxruntime.session import InferenceSession

__all__ = ["InferenceSession"]
__getattr__ = refuser("onnxruntime.capi.onnxruntime_inference_collection")
