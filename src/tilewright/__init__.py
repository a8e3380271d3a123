"""Tilewright runs convolutional networks on CPUs, on vector kernels that it compiles as it needs them."""

from typing import TYPE_CHECKING

from tilewright.errors import Error, InvalidArgumentError, UnsupportedError
from tilewright.support.lazy import lazy_exports
from tilewright.support.version import VERSION as _VERSION

if TYPE_CHECKING:
    from tilewright.layers.functions import conv, conv_transpose, separable_conv
    from tilewright.layers.gradients import conv_grad, conv_transpose_grad
    from tilewright.layers.layer import Conv
    from tilewright.layers.minimal_filtering import winograd_matrices
    from tilewright.layers.patches import col2im, im2col
    from tilewright.model import Model, load

__version__ = _VERSION
__all__ = [
    "Conv",
    "Error",
    "InvalidArgumentError",
    "Model",
    "UnsupportedError",
    "__version__",
    "col2im",
    "conv",
    "conv_grad",
    "conv_transpose",
    "conv_transpose_grad",
    "im2col",
    "load",
    "separable_conv",
    "winograd_matrices",
]

_MODULES = {
    "tilewright.layers.functions": ["conv", "conv_transpose", "separable_conv"],
    "tilewright.layers.gradients": ["conv_grad", "conv_transpose_grad"],
    "tilewright.layers.layer": ["Conv"],
    "tilewright.layers.minimal_filtering": ["winograd_matrices"],
    "tilewright.layers.patches": ["col2im", "im2col"],
    "tilewright.model": ["Model", "load"],
}
__getattr__, __dir__ = lazy_exports(__name__, _MODULES)
