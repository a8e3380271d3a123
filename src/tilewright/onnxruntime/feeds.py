"""Takes in the feeds of a run, and says what is wrong with them in the words that programs look for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.errors import InvalidArgumentError
from tilewright.onnxruntime.descriptions import NodeArg, element_name, type_name
from tilewright.onnxruntime.errors import InvalidArgument, WrongValue
from tilewright.onnxruntime.values import unwrapped
from tilewright.support.arrays import as_array


def as_arrays(feeds: Mapping[str, Any], feedable: Mapping[str, NodeArg]) -> dict[str, Any]:
    """The feeds as arrays, or lists of arrays for sequences. A feed of None counts as left out."""
    given = {name: unwrapped(value) for name, value in feeds.items()}
    return {name: _as_feed(name, value, feedable.get(name)) for name, value in given.items() if value is not None}


def _as_feed(name: str, value: Any, arg: NodeArg | None) -> np.ndarray | list[np.ndarray]:
    if arg is not None and "seq(" in arg.type and isinstance(value, list):
        return [_as_array(name, unwrapped(item), arg) for item in value]
    return _as_array(name, value, arg)


def _as_array(name: str, value: Any, arg: NodeArg | None) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if arg is None:
        raise WrongValue(f"Invalid input name: {name}")
    element = element_name(arg.type)
    dtype = None if element == "undefined" else named_dtype("float32" if element == "float" else element)
    try:
        # ONNX Runtime casts a list to the input's type, whatever it holds.
        return np.array(value, dtype) if isinstance(value, list) else as_array(value, "it", dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise WrongValue(f"Could not create a {arg.type} for the input {name!r}: {error}") from None


def check_required(feeds: Mapping[str, Any], inputs: Sequence[NodeArg]) -> None:
    if missing := [arg.name for arg in inputs if arg.name not in feeds and not arg.type.startswith("optional(")]:
        raise InvalidArgumentError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")


def check_feeds(feeds: Mapping[str, Any], inputs: Sequence[NodeArg], feedable: Mapping[str, NodeArg]) -> None:
    check_required(feeds, inputs)
    for name, array in feeds.items():
        if name not in feedable:
            raise InvalidArgument.saying(f"Invalid input name: {name}")
        if problem := _problem(feedable[name], array):
            raise InvalidArgument.saying(problem)


def _problem(arg: NodeArg, array: np.ndarray | list[np.ndarray]) -> str | None:
    if isinstance(array, list):
        wrong_types = (each.dtype for each in array if type_name(each.dtype) not in arg.type)
        return next((_wrong_type(arg, f"seq({type_name(dtype)})") for dtype in wrong_types), None)
    if (actual := type_name(array.dtype)) != arg.type and f"optional({actual})" != arg.type:
        return _wrong_type(arg, actual)
    stands_for_scalar = arg.rank == 0 and array.size == 1
    if arg.rank is not None and array.ndim != arg.rank and not stands_for_scalar:
        return f"Invalid rank for input: {arg.name} Got: {array.ndim} Expected: {arg.rank}"
    wrong = "".join(
        f"\n index: {axis} Got: {size} Expected: {stated}"
        for axis, (size, stated) in enumerate(zip(array.shape, arg.shape))
        if isinstance(stated, int) and size != stated
    )
    return f"Got invalid dimensions for input: {arg.name} for the following indices{wrong}" if wrong else None


def _wrong_type(arg: NodeArg, actual: str) -> str:
    return f"Unexpected input data type. Actual: ({actual}) , expected: ({arg.type}), for input: {arg.name}"
