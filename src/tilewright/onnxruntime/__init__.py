"""ONNX Runtime's Python interface, run by Tilewright: `import tilewright.onnxruntime as ort`, or call `install()`."""

from tilewright.onnxruntime import capi
from tilewright.onnxruntime.binding import IOBinding
from tilewright.onnxruntime.descriptions import ModelMetadata, NodeArg
from tilewright.onnxruntime.environment import VERSION as __version__
from tilewright.onnxruntime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from tilewright.onnxruntime.fallback import FallbackWarning
from tilewright.onnxruntime.installation import install, submodule_getter
from tilewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.onnxruntime.providers import get_all_providers, get_available_providers
from tilewright.onnxruntime.session import InferenceSession
from tilewright.onnxruntime.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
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
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
__getattr__ = submodule_getter("onnxruntime")
