"""Checks an op's attributes against the types that its operator declares."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from tilewright.errors import InvalidArgumentError

Ints = tuple[int, ...]
Floats = tuple[float, ...]

_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def checked_attributes(operator: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    fields = {field.name: field for field in operator.attribute_fields()}
    if unknown := given.keys() - fields.keys():
        raise InvalidArgumentError(f"there is no attribute {unknown.pop()!r}. It has {', '.join(fields) or 'none'}.")
    for name, field in fields.items():
        if field.default is dataclasses.MISSING and name not in given:
            raise InvalidArgumentError(f"the attribute {name!r} is required.")
    return {name: checked(name, fields[name].type, value) for name, value in given.items()}


def checked(name: str, annotation: Any, value: Any) -> Any:
    """`value` in the plain form of its type. A choice among strings may be in either letter case."""
    try:
        return _convert(annotation, value)
    except (TypeError, OverflowError):
        raise InvalidArgumentError(f"{name} is {value!r}, but must be {_describe(annotation)}.") from None


def _convert(annotation: Any, value: Any) -> Any:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return None if value is None and NoneType in arguments else _convert(arguments[0], value)
    if origin is Literal and isinstance(value, str):
        for choice in arguments:
            if choice.lower() == value.lower():
                return choice
    if origin is tuple and (isinstance(value, np.ndarray | Sequence) and not isinstance(value, str | bytes)):
        return tuple(_convert(arguments[0], item) for item in value)
    if annotation is bool and isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    if annotation is int and isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if annotation is float and isinstance(value, numbers.Real):
        return float(value)
    if origin is None and annotation not in (int, bool) and isinstance(value, annotation):
        return value
    raise TypeError


def _describe(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is tuple:
        return f"a sequence, each item {_describe(arguments[0])}"
    return _describe(arguments[0]) if arguments else _NAMES.get(annotation, f"a {annotation.__name__}")
