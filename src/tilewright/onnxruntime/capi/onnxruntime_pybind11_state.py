"""The names that ONNX Runtime keeps in its compiled module."""

from tilewright.onnxruntime import errors
from tilewright.onnxruntime.descriptions import *  # noqa: F403
from tilewright.onnxruntime.environment import *  # noqa: F403
from tilewright.onnxruntime.errors import *  # noqa: F403
from tilewright.onnxruntime.options import *  # noqa: F403
from tilewright.onnxruntime.providers import *  # noqa: F403
from tilewright.onnxruntime.values import *  # noqa: F403

__getattr__ = errors.refuser("onnxruntime.capi.onnxruntime_pybind11_state")
