"""Tilewright runs convolutional networks on CPUs, on vector kernels that it compiles as it needs them."""

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.layers.functions import conv, conv_transpose, separable_conv
from tilewright.layers.layer import Conv
from tilewright.model import Model, load

__version__ = "0.1.0"
__all__ = [
    "Conv",
    "Error",
    "InvalidArgumentError",
    "Model",
    "UnsupportedError",
    "__version__",
    "conv",
    "conv_transpose",
    "load",
    "separable_conv",
]
