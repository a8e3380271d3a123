"""Takes in the feeds of a run, and says what is wrong with them in the words that programs look for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.errors import InvalidArgumentError
from tilewright.onnxruntime.descriptions import NodeArg, type_name
from tilewright.onnxruntime.errors import InvalidArgument, WrongValue
from tilewright.support.arrays import as_array


def as_arrays(feeds: Mapping[str, Any], feedable: Mapping[str, NodeArg]) -> dict[str, np.ndarray]:
    """A feed of None counts as left out."""
    return {name: _as_array(name, value, feedable.get(name)) for name, value in feeds.items() if value is not None}


def _as_array(name: str, value: Any, arg: NodeArg | None) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if arg is None:
        raise WrongValue(f"Invalid input name: {name}")
    element = arg.type.removeprefix("tensor(").removesuffix(")")
    dtype = None if element == "undefined" else named_dtype("float32" if element == "float" else element)
    try:
        # ONNX Runtime casts a list to the input's type, whatever it holds.
        return np.array(value, dtype) if isinstance(value, list) else as_array(value, "it", dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise WrongValue(f"Could not create a {arg.type} for the input {name!r}: {error}") from None


def check_feeds(feeds: Mapping[str, np.ndarray], required: Sequence[NodeArg], feedable: Mapping[str, NodeArg]) -> None:
    if missing := [arg.name for arg in required if arg.name not in feeds]:
        raise InvalidArgumentError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")
    for name, array in feeds.items():
        if name not in feedable:
            raise InvalidArgument.saying(f"Invalid input name: {name}")
        if problem := _problem(feedable[name], array):
            raise InvalidArgument.saying(problem)


def _problem(arg: NodeArg, array: np.ndarray) -> str | None:
    if (actual := type_name(array.dtype)) != arg.type:
        return f"Unexpected input data type. Actual: ({actual}) , expected: ({arg.type}), for input: {arg.name}"
    if arg.rank is not None and array.ndim != arg.rank:
        return f"Invalid rank for input: {arg.name} Got: {array.ndim} Expected: {arg.rank}"
    wrong = "".join(
        f"\n index: {axis} Got: {size} Expected: {stated}"
        for axis, (size, stated) in enumerate(zip(array.shape, arg.shape))
        if isinstance(stated, int) and size != stated
    )
    return f"Got invalid dimensions for input: {arg.name} for the following indices{wrong}" if wrong else None
