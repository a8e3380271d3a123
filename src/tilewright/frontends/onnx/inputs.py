"""Checks the caller's values against what a model states of its inputs."""

from typing import Any

import numpy as np

from tilewright.dtypes import widened
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.containers import to_input
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.support.arrays import as_array


class InputCheck:
    """One input's check. It remembers the type and shape that last passed unchanged, since most calls repeat them."""

    def __init__(self, info: TensorInfo) -> None:
        self.name = info.name
        self._info = info
        self._accepted: tuple[np.dtype, tuple[int, ...]] | None = None

    def take(self, value: Any) -> np.ndarray:
        """The array that a run takes for the caller's value."""
        if type(value) is np.ndarray and (value.dtype, value.shape) == self._accepted:
            return value
        array = to_input(self._info, value, _check)
        if array is value:
            self._accepted = array.dtype, array.shape
        return array


def _check(info: TensorInfo, value: Any) -> np.ndarray:
    array = as_array(value, f"The input {info.name!r}", info.dtype)
    if info.dtype is not None and array.dtype != info.dtype:
        raise InvalidArgumentError(
            f"The input {info.name!r} has dtype {array.dtype}, but the model takes {info.dtype}."
        )
    # Programs feed a scalar as an array of one element. As in ONNX Runtime, the ops see the shape that it has.
    stands_for_scalar = info.shape == () and array.size == 1
    if info.shape is not None and info.shape != array.shape and not stands_for_scalar:
        if array.ndim != len(info.shape):
            raise InvalidArgumentError(
                f"The input {info.name!r} has shape {array.shape}, of rank {array.ndim}, "
                f"but the model takes rank {len(info.shape)}: {info.shape}."
            )
        for axis, (size, stated) in enumerate(zip(array.shape, info.shape)):
            if type(stated) is int and size != stated:
                raise InvalidArgumentError(
                    f"The input {info.name!r} has shape {array.shape}, but the model takes {info.shape}: "
                    f"axis {axis} must have size {stated}, not {size}."
                )
    return widened(array)
