"""Sequences and optionals as a model's inputs and outputs. To the caller, a sequence is a list, and empty is None."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.dtypes import narrowed
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.support.boxes import as_sequence, empty_optional, has_element, is_box, items_of


def to_input(info: TensorInfo, value: Any, to_tensor: Callable[[TensorInfo, Any], np.ndarray]) -> np.ndarray:
    """What a run takes for the caller's `value`. `to_tensor` checks and converts each tensor in it."""
    if info.is_optional and value is None:
        return empty_optional()
    if not info.is_sequence:
        return to_tensor(info, value)
    if not isinstance(value, list | tuple):
        raise InvalidArgumentError(
            f"The input {info.name!r} is a {type(value).__name__}, but the model takes a sequence: a list of arrays."
        )
    # Exporters state one item's shape for a sequence whose items differ, so only the type is checked.
    return as_sequence(
        to_tensor(replace(info, name=f"{info.name}[{number}]", shape=None), item) for number, item in enumerate(value)
    )


def from_output(info: TensorInfo, result: np.ndarray) -> Any:
    """What the caller gets for a run's `result`."""
    if result.dtype is info.dtype:
        return result
    if not is_box(result):
        return narrowed(result, info.dtype)
    if not has_element(result):
        return None
    # An item may be a constant, an input or a view of one.
    return [narrowed(item.copy(), info.dtype) for item in items_of(result)]
