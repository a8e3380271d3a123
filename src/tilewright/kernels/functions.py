"""Every elementwise function, by name.

Each takes the primitives `m` of `vector_math`, then its operands, then its parameters. The same definition emits vector
code and folds constants. Activations pass NaN on.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "identity": lambda m, x: x,
    "cast": lambda m, x, dtype: x.astype(dtype),
    "add": lambda m, x, y: x + y,
    "subtract": lambda m, x, y: x - y,
    "multiply": lambda m, x, y: x * y,
    "negate": lambda m, x: -x,
    "square": lambda m, x: x * x,
    "reciprocal": lambda m, x: 1.0 / x,
    "multiply_add": lambda m, x, y, z: m.fma(x, y, z),
    "affine": lambda m, x, scale, shift: m.fma(x, scale, shift),
    "abs": lambda m, x: m.abs(x),
    "sqrt": lambda m, x: m.sqrt(x),
    "exp": lambda m, x: m.exp(x),
    "log": lambda m, x: m.log(x),
    "erf": lambda m, x: m.erf(x),
    "tanh": lambda m, x: m.tanh(x),
    "sigmoid": lambda m, x: m.sigmoid(x),
    "at_least": lambda m, x, low: m.at_least(x, low),
    "at_most": lambda m, x, high: m.at_most(x, high),
    "relu": lambda m, x: m.at_least(x, 0),
    "relu6": lambda m, x: m.at_most(m.at_least(x, 0), 6),
    "leaky_relu": lambda m, x, slope=0.01: m.where(x < 0, x * slope, x),
    "silu": lambda m, x: x * m.sigmoid(x),
    "gelu": lambda m, x: x * m.fma(m.erf(x * math.sqrt(0.5)), 0.5, 0.5),
    "equal": lambda m, x, y: m.equal(x, y),
    "not_equal": lambda m, x, y: ~m.equal(x, y),
    "less": lambda m, x, y: x < y,
    "less_equal": lambda m, x, y: x <= y,
    "greater": lambda m, x, y: x > y,
    "greater_equal": lambda m, x, y: x >= y,
    "and": lambda m, x, y: x & y,
    "or": lambda m, x, y: x | y,
    "xor": lambda m, x, y: x ^ y,
    "not": lambda m, x: ~x,
    "where": lambda m, condition, x, y: m.where(condition, x, y),
}


def _library(name: str, m: Any, x: Any) -> Any:
    return m.library(name, x)


FUNCTIONS |= {
    name: partial(_library, name)
    for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
}


def _function(definition: Callable[..., Any]) -> Callable[..., Any]:
    FUNCTIONS[definition.__name__] = definition
    return definition


@_function
def divide(m: Any, x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind == "f" else m.quotient(x, y)


@_function
def maximum(m: Any, x: Any, y: Any) -> Any:
    return m.where(m.equal(y, y), m.at_least(x, y), y)


@_function
def minimum(m: Any, x: Any, y: Any) -> Any:
    return m.where(m.equal(y, y), m.at_most(x, y), y)


@_function
def hardsigmoid(m: Any, x: Any, slope: float = 1 / 6, shift: float = 0.5) -> Any:
    return m.at_most(m.at_least(m.fma(x, slope, shift), 0), 1)


@_function
def hardswish(m: Any, x: Any) -> Any:
    return x * hardsigmoid(m, x)


def lowest(dtype: np.dtype) -> float:
    """What a maximum starts from."""
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else int(np.iinfo(dtype).min)


def highest(dtype: np.dtype) -> float:
    return math.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)
