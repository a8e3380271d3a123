"""Tilewright runs convolutional networks on CPUs, on vector kernels that it compiles as it needs them."""

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.layers.functions import conv, conv_transpose, separable_conv
from tilewright.layers.layer import Conv
from tilewright.layers.minimal_filtering import winograd_matrices
from tilewright.layers.patches import col2im, im2col
from tilewright.model import Model, load

__version__ = "0.1.0"
__all__ = [
    "Conv",
    "Error",
    "InvalidArgumentError",
    "Model",
    "UnsupportedError",
    "__version__",
    "col2im",
    "conv",
    "conv_transpose",
    "im2col",
    "load",
    "separable_conv",
    "winograd_matrices",
]
