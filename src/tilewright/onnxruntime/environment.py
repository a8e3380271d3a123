"""What ONNX Runtime tells about itself, and its switches for the whole process."""

import operator
import os

import tilewright
from tilewright.errors import InvalidArgumentError
from tilewright.onnxruntime.errors import WrongType, WrongValue

__all__ = [
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

# The release whose interface is followed. Programs compare it with the oldest that they accept, and some parse each
# part as an integer, so it has no suffix.
VERSION = "1.32.0"

seed: int | None = None
"""What `set_seed` was last given."""


def is_switched_on(variable: str, default: bool) -> bool:
    """Read an environment variable that is 0 or 1. A program that was written for ONNX Runtime has no keyword."""
    setting = os.environ.get(variable, "").strip()
    if setting not in ("", "0", "1"):
        raise InvalidArgumentError(f"{variable} is {setting!r}, but must be 0 or 1.")
    return setting == "1" if setting else default


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tilewright {tilewright.__version__}, with the interface of ONNX Runtime {VERSION}"


def get_device() -> str:
    return "CPU"


def set_seed(number: int, /) -> None:
    """Seed the random ops of the sessions that are made from now on, where the model gives no seed."""
    global seed
    if not hasattr(number, "__index__"):
        raise WrongType(f"The seed is {number!r}, but must be an integer.")
    seed = operator.index(number)


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Tilewright needs none of these libraries."""


def set_default_logger_severity(severity: int) -> None:
    """The level is only checked: Tilewright's events go to Python's `logging`."""
    if severity not in range(5):
        raise WrongValue(f"The logger's severity is {severity!r}, but must be from 0 (verbose) to 4 (fatal).")


def set_default_logger_verbosity(verbosity: int) -> None:
    """Tilewright's events go to Python's `logging`."""


def enable_telemetry_events() -> None:
    """Tilewright has no telemetry, and sends nothing after this call either."""


def disable_telemetry_events() -> None:
    """Tilewright has no telemetry."""
