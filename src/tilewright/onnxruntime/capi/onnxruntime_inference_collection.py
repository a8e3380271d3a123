"""The module in which ONNX Runtime defines its session."""

from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.errors import refuser
from tilewright.onnxruntime.session import InferenceSession
from tilewright.onnxruntime.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
__getattr__ = refuser("onnxruntime.capi.onnxruntime_inference_collection")
