"""The backend of `torch.compile(model, backend="tilewright")`, the two calls that go with it, and `conv`."""

from tilewright.torch.compiler import backend
from tilewright.torch.convolution import conv
from tilewright.torch.explanation import explain
from tilewright.torch.weights import refresh

__all__ = ["backend", "conv", "explain", "refresh"]
