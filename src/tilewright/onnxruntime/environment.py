"""What ONNX Runtime tells about itself, and its switches for the whole process."""

import tilewright
from tilewright.onnxruntime.errors import WrongValue

__all__ = [
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_build_info",
    "get_device",
    "get_version_string",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

# The release whose interface is followed. Programs compare it with the oldest that they accept, and some parse each
# part as an integer, so it has no suffix.
VERSION = "1.32.0"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tilewright {tilewright.__version__}, with the interface of ONNX Runtime {VERSION}"


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """Tilewright keeps no log, so the level is only checked."""
    if severity not in range(5):
        raise WrongValue(f"The logger's severity is {severity!r}, but must be from 0 (verbose) to 4 (fatal).")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Tilewright keeps no log."""


def enable_telemetry_events() -> None:
    """Tilewright has no telemetry, and sends nothing after this call either."""


def disable_telemetry_events() -> None:
    """Tilewright has no telemetry."""
