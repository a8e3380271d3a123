"""Tilewright runs convolutional networks on CPUs, on vector kernels that it compiles as it needs them."""

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.model import Model, load

__version__ = "0.1.0"
__all__ = ["Error", "InvalidArgumentError", "Model", "UnsupportedError", "__version__", "load"]
