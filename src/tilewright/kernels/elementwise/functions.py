"""Every elementwise function, by name.

Each takes the primitives `m` of `vector_math`, then its operands, then its parameters. The same definition emits vector
code and folds constants. Activations pass NaN on.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.dtypes import computed_type
from tilewright.jit import FLOAT32, FLOAT64, INT32, UINT8
from tilewright.kernels.elementwise.derivatives import DERIVATIVES

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "identity": lambda m, x: x,
    "zero": lambda m, x: m.full_like(x, 0),
    "one": lambda m, x: m.full_like(x, 1),
    "add": lambda m, x, y: x + y,
    "subtract": lambda m, x, y: x - y,
    "multiply": lambda m, x, y: x * y,
    "negate": lambda m, x: -x,
    "square": lambda m, x: x * x,
    "reciprocal": lambda m, x: 1.0 / x,
    "multiply_add": lambda m, x, y, z: m.fma(x, y, z),
    "scale_and_add": lambda m, x, y, z: m.fma(x.astype(FLOAT32), y, z),
    "nearest_level": lambda m, steps, dtype, fits_int32=False: m.nearest_level(steps, dtype, fits_int32),
    "nearest_level_between": lambda m, steps, low, high, zero, to: m.nearest_level_between(steps, low, high, zero, to),
    "look_up": lambda m, levels, table: m.look_up(table, levels),
    "squared_difference": lambda m, x, y: (x - y) * (x - y),
    "divide_or_zero": lambda m, x, y: m.where(m.equal(y, 0), y, x / y),
    "round": lambda m, x: m.rint(x),
    "ceil": lambda m, x: -floor(m, -x),
    "abs": lambda m, x: m.abs(x),
    "sqrt": lambda m, x: m.sqrt(x),
    "exp": lambda m, x: m.exp(x),
    "log": lambda m, x: m.log(x),
    "expm1": lambda m, x: m.expm1(x),
    "log1p": lambda m, x: m.log1p(x),
    "sin": lambda m, x: m.sin(x),
    "cos": lambda m, x: m.cos(x),
    "atan2": lambda m, y, x: m.library("atan2", y, x),
    "erf": lambda m, x: cast(m, m.erf(_real(x)), x.dtype),
    "tanh": lambda m, x: m.tanh(x),
    "sigmoid": lambda m, x: m.sigmoid(x),
    "at_least": lambda m, x, low: m.at_least(x, low),
    "at_most": lambda m, x, high: m.at_most(x, high),
    "clamp": lambda m, x, low, high: m.at_most(m.at_least(x, low), high),
    "relu": lambda m, x: m.at_least(x, 0),
    "relu6": lambda m, x: m.at_most(m.at_least(x, 0), 6),
    "leaky_relu": lambda m, x, slope=0.01: m.where(x < 0, x * slope, x),
    "thresholded_relu": lambda m, x, threshold=1.0: m.where(x <= threshold, 0, x),
    "elu": lambda m, x, scale=1.0: m.where(x < 0, m.expm1(x) * scale, x),
    "selu": lambda m, x, scale, factor: m.where(x < 0, m.expm1(x) * scale, x) * factor,
    "celu": lambda m, x, scale=1.0: m.where(x < 0, m.expm1(x / scale) * scale, x),
    "softsign": lambda m, x: x / (m.abs(x) + 1),
    "swish": lambda m, x, slope: x * m.gate(x * slope),
    "silu": lambda m, x: x * m.gate(x),
    "gelu": lambda m, x: m.gelu(x),
    "gelu_tanh": lambda m, x: x * m.gate(x * m.fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi)),
    "is_nan": lambda m, x: ~m.equal(x, x),
    "is_inf": lambda m, x, negative, positive: m.equal(x, -math.inf) & negative | m.equal(x, math.inf) & positive,
    "finite_or_zero": lambda m, x: m.where(m.abs(x) < math.inf, x, 0),
    "unmask": lambda m, x: m.where(m.equal(x, -math.inf), 0, x),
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
    **DERIVATIVES,
}


def _library(name: str, m: Any, x: Any) -> Any:
    return m.library(name, x)


FUNCTIONS |= {
    name: partial(_library, name) for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
}


def _function(definition: Callable[..., Any]) -> Callable[..., Any]:
    FUNCTIONS[definition.__name__] = definition
    return definition


def _real(x: Any) -> Any:
    return x if x.dtype.kind == "f" else x.astype(FLOAT64)


@_function
def cast(m: Any, x: Any, dtype: np.dtype) -> Any:
    """Convert `x` to `dtype`. For a 16-bit float, the result is rounded to that type, but held as a float32."""
    return x.astype(dtype) if computed_type(dtype) == dtype else m.narrowed(x, dtype.name)


@_function
def affine(m: Any, x: Any, scale: float, shift: float) -> Any:
    if x.dtype.kind == "f":
        return m.fma(x, scale, shift)
    if scale % 1 or shift % 1 or not all(lowest(x.dtype) <= n <= highest(x.dtype) for n in (scale, shift)):
        return m.fma(_real(x), scale, shift).astype(x.dtype)
    return m.fma(x, int(scale), int(shift))


@_function
def floor(m: Any, x: Any) -> Any:
    nearest = m.rint(x)
    return m.where(nearest > x, nearest - 1, nearest)


@_function
def sign(m: Any, x: Any) -> Any:
    if x.dtype.kind == "u":
        return m.at_most(x, 1)
    return m.where(x > 0, 1, m.where(x < 0, -1, x))


@_function
def remainder(m: Any, x: Any, y: Any) -> Any:
    """The remainder with the sign of `x`. An integer divisor of 0 gives 0."""
    if x.dtype.kind == "f":
        return m.library("fmod", x, y)
    return m.where(m.equal(y, 0), y, x - m.quotient(x, y) * y)


@_function
def modulo(m: Any, x: Any, y: Any) -> Any:
    """The remainder with the sign of `y`."""
    rest = remainder(m, x, y)
    rest = m.where(((rest < 0) ^ (y < 0)) & ~m.equal(rest, 0), rest + y, rest)
    return m.copysign(rest, y) if x.dtype.kind == "f" else rest


@_function
def power(m: Any, x: Any, y: Any) -> Any:
    """`x` to the power `y`, in the type of `x`."""
    if "f" in (x.dtype.kind, y.dtype.kind):
        return m.power(_real(x), y).astype(x.dtype)
    # Only 1 and -1 have integer reciprocals, and then the exponent's last bit decides.
    result = m.integer_power(x, m.where(y < 0, y & 1, y))
    return m.where((y < 0) & ~m.equal(m.abs(x), 1), 0, result)


def is_plain_exponent(exponent: float) -> bool:
    """Whether a few products and square roots make up this power."""
    return 0 < abs(exponent) <= 8 and exponent % 0.25 == 0


@_function
def fixed_power(m: Any, x: Any, exponent: float) -> Any:
    if not is_plain_exponent(exponent):
        return m.power(x, m.full_like(x, exponent))
    whole, quarters = divmod(int(abs(exponent) * 4), 4)
    if quarters:
        # C's pow drops the sign of infinity and of zero here, where a square root would not.
        x = m.where(m.equal(x, -math.inf), math.inf, x + 0.0)
    factors = [x] * whole
    if quarters:
        root = m.sqrt(x)
        factors += [root] * (quarters // 2) + [m.sqrt(root)] * (quarters % 2)
    result = math.prod(factors[1:], start=factors[0])
    return result if exponent > 0 else 1.0 / result


def _shifts_all_out(y: Any) -> Any:
    return (y < 0) | (y >= 8 * y.dtype.itemsize)


@_function
def shift_left(m: Any, x: Any, y: Any) -> Any:
    return m.where(_shifts_all_out(y), 0, x << y)


@_function
def shift_right(m: Any, x: Any, y: Any) -> Any:
    return m.where(_shifts_all_out(y), x >> (8 * x.dtype.itemsize - 1) >> 1, x >> y)


@_function
def quantise(m: Any, x: Any, scale: Any, zero: Any, dtype: np.dtype, rounds_last: bool) -> Any:
    """x / scale + zero, rounded half to even. The zero point is added before rounding only with `rounds_last`."""
    steps = x.astype(scale.dtype) / scale
    zero = zero.astype(scale.dtype)
    if rounds_last:
        return m.nearest_level(steps + zero, dtype)
    return m.nearest_level_between(steps, lowest(dtype) - zero, highest(dtype) - zero, zero, dtype)


@_function
def flip_sign(m: Any, x: Any, dtype: np.dtype) -> Any:
    """Convert between int8 and uint8 levels, which lie 128 apart."""
    return (x.astype(UINT8) ^ 0x80).astype(dtype)


@_function
def dequantise(m: Any, x: Any, scale: Any, zero: Any) -> Any:
    # Float32 holds the difference of narrow levels exactly, and those that were just rounded are floats already.
    exact = FLOAT32 if max(x.dtype.itemsize, zero.dtype.itemsize) <= 2 else INT32
    return (x.astype(exact) - zero.astype(exact)).astype(FLOAT32) * scale.astype(FLOAT32)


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


@_function
def softplus(m: Any, x: Any, slope: float = 1.0) -> Any:
    x = x * slope
    return (m.at_least(x, 0) + m.log1p(m.exp(-m.abs(x)))) / slope


@_function
def mish(m: Any, x: Any) -> Any:
    """With e = exp(x) and n = e (e + 2), tanh(softplus(x)) is n / (n + 2), which rounds to 1 from x = 20 on."""
    e = m.exp(m.at_most(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


@_function
def shrink(m: Any, x: Any, bias: float, threshold: float) -> Any:
    """ONNX's Shrink. Under a negative threshold both of the standard's conditions can hold, and the first wins."""
    real = _real(x)
    return m.where(real < -threshold, real + bias, m.where(real <= threshold, 0, real - bias)).astype(x.dtype)


def lowest(dtype: np.dtype) -> float:
    """The lowest value of `dtype`, which a maximum starts from."""
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else int(np.iinfo(dtype).min)


def highest(dtype: np.dtype) -> float:
    return math.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)
