"""The backend of `torch.compile(model, backend="tilewright")`, and the two calls that go with it."""

from tilewright.torch.compiler import backend
from tilewright.torch.explanation import explain
from tilewright.torch.weights import refresh

__all__ = ["backend", "explain", "refresh"]
