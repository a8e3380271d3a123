"""The checks that the backward kinds share."""

from tilewright.errors import InvalidArgumentError
from tilewright.ops.checks import integers
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Shape


def check_upstream(dy: Spec, result: Spec) -> None:
    """Refuse a `dy` that lacks the type or the shape of the forward op's `result`."""
    if dy.dtype != result.dtype:
        raise InvalidArgumentError(f"dy is {dy.dtype}, but must be {result.dtype}, like the forward op's result.")
    if dy.shape != result.shape:
        raise InvalidArgumentError(f"dy has shape {dy.shape}, but the forward op's result has shape {result.shape}.")


def stated_shape(name: str, attribute: Shape | None, tensor: Spec | None, rank: int) -> Shape:
    """The shape of a gradient, which oneDNN gives as an attribute, or as an input that overrules the attribute."""
    shape = attribute if tensor is None else integers(tensor, name)
    if shape is None:
        raise InvalidArgumentError(f"it needs {name}, as an attribute or as an input.")
    if len(shape) != rank or any(size < 0 for size in shape):
        raise InvalidArgumentError(f"{name} is {shape}, but must be a shape of rank {rank}, like dy's.")
    return shape
