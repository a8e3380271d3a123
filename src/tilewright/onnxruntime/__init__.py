"""ONNX Runtime's Python interface, run by Tilewright: `import tilewright.onnxruntime as ort`, or call `install()`."""

from tilewright.onnxruntime import capi
from tilewright.onnxruntime.descriptions import ModelMetadata, NodeArg
from tilewright.onnxruntime.environment import VERSION as __version__
from tilewright.onnxruntime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_device,
    get_version_string,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from tilewright.onnxruntime.errors import refuser
from tilewright.onnxruntime.installation import install
from tilewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.onnxruntime.providers import get_all_providers, get_available_providers
from tilewright.onnxruntime.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__getattr__ = refuser("onnxruntime")
