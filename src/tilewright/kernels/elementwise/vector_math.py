"""The primitives that elementwise functions are written in, once for kernels and once for NumPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.jit import FLOAT32, FLOAT64, INT32, INT64, Builder, Value, levels, powers
from tilewright.jit.tables import look_up

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # The high part has 9 bits, so n * high is exact.
_ROUNDER = levels.rounder(FLOAT32)
_WIDE_ROUNDER = levels.rounder(FLOAT64)
_EXPONENT_BIAS = 127
_SUBNORMAL_LIFT = 149  # The smallest subnormal is 2^-149.
_TINY_BELOW = -86.9  # The exponential is below 2^-125, where floats are evenly spaced.
_ZERO_BELOW = -104.0  # The exponential is less than half of the smallest subnormal.

SOFTMAX_LIFT = 24
"""With a factor of 2 to this power, every exponential that float32 can tell from 0 is a normal number."""

# Least-squares fits at Chebyshev nodes, lowest power first. test_functions.py bounds their errors.
_EXP = (1.0, 0.9999995, 0.49999136, 0.16668122, 0.0418993, 0.008261362)
_EXP2 = (1.0, 0.6931513, 0.24016444, 0.055799913, 0.009017029, 0.0018671307)
_TANH = (1.0, -0.33332562, 0.13312599, -0.0521884, 0.015580099)
_LOG = (2.0, 0.66666776, 0.3997728, 0.29878175)
_ERF_NEAR = (1.1283791, -0.3761232, 0.112801306, -0.02670995, 0.0049160235, -0.0005625396)
_ERF_FAR = (-0.00075462816, -1.1253767, -0.64104736, -0.10053505, 0.02058317, -0.0026282424, 0.00015327828)
# The eighth root of the normal distribution's tail, fitted for the least error in GELU, and where that fit reaches 0.
_TAIL = (
    0.91700405,
    -0.091457695,
    -0.031927135,
    -0.0006735085,
    0.0015057755,
    3.3553777e-05,
    -6.0035418e-05,
    7.4443374e-06,
    -2.936029e-07,
)
_TAIL_END = 8.329364

# Taylor series. The last three are summed in float64, and are long enough to leave a float32 only its final rounding.
_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 9))
_WIDE_EXP = tuple(1 / math.factorial(n) for n in range(10))
_WIDE_LOG = tuple(2 / n for n in range(1, 14, 2))
_WIDE_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(9))
# The high part has 32 bits, so its product with a count of half turns below the limit is exact.
_PI_HIGH = round(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_LARGEST_ANGLE = 2.0**19


class VectorMath:
    """The primitives as vector code. In float32 the common functions are polynomials; the rest call the C library."""

    def __init__(self, k: Builder) -> None:
        self.k = k
        self.where = k.select
        self.at_least = k.maximum
        self.at_most = k.minimum
        self.fma = k.fma
        self.nearest_level = levels.nearest_level
        self.nearest_level_between = levels.nearest_level_between

    def full_like(self, x: Value, number: float) -> Value:
        return x.like(number)

    def equal(self, x: Value, y: Value | float) -> Value:
        return x.equals(y)

    def abs(self, x: Value) -> Value:
        return self.k.intrinsic("fabs", x) if x.dtype.kind == "f" else self.where(x < 0, -x, x)

    def sqrt(self, x: Value) -> Value:
        return self.k.intrinsic("sqrt", x)

    def copysign(self, x: Value, sign: Value) -> Value:
        return self.k.intrinsic("copysign", x, sign)

    def rint(self, x: Value) -> Value:
        """Round half to even, by pushing the fraction out of the mantissa: not every target has an instruction."""
        big = 2.0 ** np.finfo(x.dtype).nmant
        size = self.abs(x)
        return self.where(size < big, self.copysign(size + big - big, x), x)

    def bits(self, x: Value) -> Value:
        """A float's bits, as a signed integer."""
        return x.reinterpret(np.dtype(f"i{x.dtype.itemsize}"))

    def look_up(self, table: Value, index: Value) -> Value:
        return look_up(self.k, table, index)

    def quotient(self, x: Value, y: Value) -> Value:
        """Integer division toward zero. It gives 0 for a divisor of 0, and never traps."""
        if x.dtype.kind == "u":
            return self.where(y.equals(0), 0, x // self.at_least(y, 1))
        return self.where((y + 1).within(3), x * y, x // self.where((y + 1).within(3), 1, y))

    def library(self, name: str, *arguments: Value) -> Value:
        """A function of the C library, in float64, one lane at a time."""
        k = self.k
        first = arguments[0]
        lanes = k.local(FLOAT64, len(arguments), first.lanes)
        for number, argument in enumerate(arguments):
            lanes.store(number, 0, value=argument.astype(FLOAT64))
        with k.loop(first.lanes) as lane:
            lanes.store(0, lane, value=k.call(name, [lanes.load(n, lane) for n in range(len(arguments))], FLOAT64))
        return lanes.vector(0, 0, lanes=first.lanes).astype(first.dtype)

    def exp(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("exp", x)
        # A power from -150 to 128 does not fit one exponent. So the fraction takes a factor of 2 from it.
        fraction, shifted = self._split_exp(self.at_most(self.at_least(x, _ZERO_BELOW), 89.0), lift=-1)
        is_tiny = x < _TINY_BELOW
        shifted = shifted + self.where(is_tiny, shifted.like(_SUBNORMAL_LIFT), 0)
        return self._lowered_where(is_tiny, (fraction + fraction) * _two_to(shifted))

    def decay(self, x: Value, lift: int = 0) -> Value:
        """exp(x) * 2^lift by a shorter way, for x <= 0 as in a softmax. It may give 0 in place of a subnormal.

        A masked x, however far below 0, gives 0 with no underflow, which is as slow as a subnormal.
        """
        if x.dtype != FLOAT32:
            return self.exp(x) * 2.0**lift
        vanishing = -88.0 - lift * math.log(2)
        if powers.has_instructions_for(x):
            # This product's rounding is no more than that of the subtraction that a softmax's x comes from.
            power = x * (1 / math.log(2))
            if lift:
                power = self.where(x < vanishing, -math.inf, power)
            coefficients = [coefficient * 2.0**lift for coefficient in _EXP2]
            return powers.scale(self._polynomial(coefficients, powers.fraction(power)), power)
        fraction, shifted = self._split_exp(self.at_least(x, vanishing), lift=lift)
        return fraction * _two_to(shifted)

    def sigmoid(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            decayed = self.exp(-self.abs(x))
            return self.where(x < 0, decayed, 1) / (decayed + 1.0)
        fraction, shifted = self._split_exp(self.at_most(self.at_least(x, _ZERO_BELOW), 80.0), sign=-1)
        # Where exp(-x) has been scaled down to fit, it was so large that the 1 does not count.
        is_tiny = x < _TINY_BELOW
        shifted = shifted - self.where(is_tiny, shifted.like(_SUBNORMAL_LIFT), 0)
        denominator = self.fma(fraction, _two_to(shifted), self.where(is_tiny, 0, x.like(1)))
        return self._lowered_where(is_tiny, 1.0 / denominator)

    def gate(self, x: Value) -> Value:
        """A shorter `sigmoid` for the inside of an activation. It may give 0 in place of a subnormal."""
        if x.dtype != FLOAT32:
            return self.sigmoid(x)
        # At -88.7 the power is 128, whose factor is infinity, so the result is exactly 0 from there on.
        fraction, shifted = self._split_exp(self.at_most(self.at_least(x, -88.7), 80.0), sign=-1)
        return 1.0 / self.fma(fraction, _two_to(shifted), 1.0)

    def tanh(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("tanh", x)
        size = self.abs(x)
        far = self.copysign(self.fma(self.gate(size * -2.0), -2.0, 1.0), x)
        return self.where(size < 0.6, x * self._polynomial(_TANH, x * x), far)

    def erf(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("erf", x)
        # Beyond 1, log(1 - erf) is smooth enough for a short polynomial. From 4 on, erf rounds to 1.
        size = self.at_most(self.abs(x), 4.0)
        fraction, shifted = self._split_exp(self._polynomial(_ERF_FAR, size))
        far = self.copysign(self.fma(-fraction, _two_to(shifted), 1.0), x)
        return self.where(size < 1.0, x * self._polynomial(_ERF_NEAR, x * x), far)

    def gelu(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return x * self.fma(self.erf(x * math.sqrt(0.5)), 0.5, 0.5)
        # x / 2 + |x| * (1 / 2 - tail(|x|)). Three squarings stand in for the exponential that the tail would need.
        root = self._polynomial(_TAIL, self.at_most(self.abs(x), _TAIL_END))
        for _ in range(2):
            root = root * root
        return self.fma(self.abs(x), self.fma(-root, root, 0.5), x * 0.5)

    def log(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("log", x)
        # x = 2^power * m with m near 1, and log(m) = 2 atanh(s) with s = (m - 1) / (m + 1).
        tiny = x < 2.0**-126
        bits = self.where(tiny, x * 2.0**24, x).reinterpret(INT32)
        power = (bits - int(np.float32(0.5**0.5).view(np.int32))) >> 23
        mantissa = (bits - (power << 23)).reinterpret(FLOAT32)
        s = (mantissa - 1.0) / (mantissa + 1.0)
        scale = self.where(tiny, power - 24, power).astype(FLOAT32)
        result = self.fma(scale, math.log(2), s * self._polynomial(_LOG, s * s))
        special = self.where(x.equals(0), -math.inf, self.where(x < 0, math.nan, x))
        return self.where((x > 0) & (x < math.inf), result, special)

    def expm1(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("expm1", x)
        return self.where(self.abs(x) < 0.5, x * self._polynomial(_EXPM1, x), self.exp(x) - 1.0)

    def log1p(self, x: Value) -> Value:
        """log(1 + x). The ratio of x to (1 + x) - 1 makes up for the rounding of that sum."""
        total = x + 1.0
        return self.where(total.equals(1) | x.equals(math.inf), x, self.log(total) * (x / (total - 1.0)))

    def sin(self, x: Value) -> Value:
        return self._wave("sin", x, 0.0)

    def cos(self, x: Value) -> Value:
        return self._wave("cos", x, 0.5)

    def power(self, x: Value, y: Value) -> Value:
        """C's pow, for a float `x` and a `y` of any type."""
        if x.dtype != FLOAT32:
            return self.library("pow", x, y)
        # The exponential magnifies the logarithm's error up to a hundredfold, so both are taken in float64.
        size = self.abs(x).astype(FLOAT64)
        y = y.astype(FLOAT64)
        logarithm = self.where(size.equals(0), -math.inf, self.where(size < math.inf, self._wide_log(size), size))
        product = self.where(y.equals(0) | size.equals(1), 0, y * logarithm)
        wide = self._wide_exp(self.at_most(self.at_least(product, _ZERO_BELOW), 90.0))
        # Without this, every power of 0 would underflow as it is narrowed, which is as slow as a subnormal.
        result = self.where(product < _ZERO_BELOW, 0, wide).astype(FLOAT32)
        is_integer = self.rint(y).equals(y)
        result = self.where(is_integer & ~self.rint(y * 0.5).equals(y * 0.5), self.copysign(result, x), result)
        return self.where((x < 0) & (x > -math.inf) & ~is_integer, math.nan, result)

    def integer_power(self, x: Value, y: Value) -> Value:
        """An integer to a power that is not negative, by repeated squaring."""
        result, square, left = (self.k.variable(value) for value in (x.like(1), x, y))
        with self.k.repeat() as leave_if:
            leave_if(self.k.all(left.value.equals(0)))
            result.value = self.where((left.value & 1).equals(1), result.value * square.value, result.value)
            square.value = square.value * square.value
            left.value = left.value >> 1
        return result.value

    def narrowed(self, x: Value, name: str) -> Value:
        """The nearest float16 or bfloat16, as a float32. Few targets have instructions for either."""
        if name == "bfloat16":
            x = x.astype(FLOAT32)
            bits = x.reinterpret(INT32)
            return self.where(x.equals(x), ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).reinterpret(FLOAT32), x)
        x = x if x.dtype == FLOAT64 else x.astype(FLOAT32)
        size = self.abs(x)
        fraction = np.finfo(x.dtype).nmant
        floor = (size.reinterpret(np.dtype(f"i{x.dtype.itemsize}")) & -(1 << fraction)).reinterpret(x.dtype)
        # This number's last place has the value of the float16's last place, so adding it rounds away all below.
        big = self.at_least(floor, 2.0**-14) * 2.0 ** (fraction - 10)
        return self.copysign(self.where(size >= 65520, math.inf, size + big - big), x).astype(FLOAT32)

    def _wave(self, name: str, x: Value, lead: float) -> Value:
        """sin(x + lead * pi), which is the C library's function `name`."""
        if x.dtype != FLOAT32:
            return self.library(name, x)
        wide = x.astype(FLOAT64)
        shifted = self.fma(wide, 1 / math.pi, lead) + _WIDE_ROUNDER
        turns = shifted - _WIDE_ROUNDER - lead
        rest = self.fma(turns, -_PI_LOW, self.fma(turns, -_PI_HIGH, wide))
        rest = (rest.reinterpret(INT64) ^ (shifted.reinterpret(INT64) << 63)).reinterpret(FLOAT64)
        near = (rest * self._polynomial(_WIDE_SIN, rest * rest)).astype(FLOAT32)
        is_far = self.abs(x) > _LARGEST_ANGLE
        result = self.k.variable(near)
        with self.k.when(~self.k.all(~is_far)):
            result.value = self.where(is_far, self.library(name, x), near)
        return result.value

    def _wide_log(self, x: Value) -> Value:
        """The logarithm of a positive and normal float64, by the method of `log`."""
        bits = x.reinterpret(INT64)
        power = (bits - int(np.float64(0.5**0.5).view(np.int64))) >> 52
        mantissa = (bits - (power << 52)).reinterpret(FLOAT64)
        s = (mantissa - 1.0) / (mantissa + 1.0)
        return self.fma(power.astype(INT32).astype(FLOAT64), math.log(2), s * self._polynomial(_WIDE_LOG, s * s))

    def _wide_exp(self, x: Value) -> Value:
        shifted = self.fma(x, 1 / math.log(2), _WIDE_ROUNDER)
        rest = self.fma(shifted - _WIDE_ROUNDER, -math.log(2), x)
        return self._polynomial(_WIDE_EXP, rest) * ((shifted.reinterpret(INT64) + 1023) << 52).reinterpret(FLOAT64)

    def _lowered_where(self, is_tiny: Value, x: Value) -> Value:
        """`x`, but x * 2^-149 where it `is_tiny`, and so is below 2^24.

        The bits of that float are the integer nearest to x. Built so, a subnormal is not slow, and no mode flushes it.
        """
        return self.where(is_tiny, (x + 0.5).astype(INT32).reinterpret(FLOAT32), x)

    def _split_exp(self, x: Value, sign: int = 1, lift: int = 0) -> tuple[Value, Value]:
        """exp(sign * x) * 2^lift as fraction * 2^power. The second result's low bits are the biased power."""
        shifted = self.fma(x, sign / math.log(2), _ROUNDER + _EXPONENT_BIAS + lift)
        power = shifted - (_ROUNDER + _EXPONENT_BIAS + lift)
        rest = self.fma(power, -sign * _LN2_LOW, self.fma(power, -sign * _LN2_HIGH, x))
        coefficients = [coefficient * sign**degree for degree, coefficient in enumerate(_EXP)]
        return self._polynomial(coefficients, rest), shifted.reinterpret(INT32)

    def _polynomial(self, coefficients: Sequence[float], x: Value) -> Value:
        result = x.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.fma(result, x, coefficient)
        return result


def _two_to(biased_exponent: Value) -> Value:
    return (biased_exponent << 23).reinterpret(FLOAT32)


class NumpyMath:
    """The primitives on NumPy arrays, to fold constants and shape arithmetic without compiling a kernel."""

    where = staticmethod(np.where)
    full_like = staticmethod(np.full_like)
    at_least = np.maximum
    at_most = np.minimum
    equal = np.equal
    abs = np.abs
    sqrt = np.sqrt
    copysign = np.copysign
    rint = np.rint
    exp = np.exp
    log = np.log
    tanh = np.tanh
    expm1 = np.expm1
    log1p = np.log1p
    sin = np.sin
    cos = np.cos

    def fma(self, x: np.ndarray, y: Any, z: Any) -> np.ndarray:
        return x * y + z

    def nearest_level(self, steps: np.ndarray, dtype: np.dtype, fits_int32: bool = False) -> np.ndarray:
        return self.nearest_level_between(steps, np.iinfo(dtype).min, np.iinfo(dtype).max, 0, dtype)

    def nearest_level_between(self, steps: np.ndarray, low: Any, high: Any, zero: Any, dtype: np.dtype) -> np.ndarray:
        return np.asarray(np.rint(np.minimum(np.fmax(steps, low), high)) + zero).astype(dtype)

    def bits(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x).view(f"i{x.dtype.itemsize}")

    def look_up(self, table: np.ndarray, index: np.ndarray) -> np.ndarray:
        entries = np.frombuffer(table.tobytes(), np.uint8, 256)
        return entries[np.broadcast_to(index, np.broadcast_shapes(index.shape, table.shape))]

    def quotient(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x - np.fmod(x, y)) // y

    def library(self, name: str, *arguments: np.ndarray) -> np.ndarray:
        return getattr(np, name)(*(array.astype(FLOAT64) for array in arguments)).astype(arguments[0].dtype)

    def power(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.library("power", x, y)

    def integer_power(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)

    def narrowed(self, x: np.ndarray, name: str) -> np.ndarray:
        return x.astype(named_dtype(name)).astype(FLOAT32)

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        decayed = np.exp(-np.abs(x))
        return np.where(x < 0, decayed, 1) / (decayed + 1)

    gate = sigmoid

    def gelu(self, x: np.ndarray) -> np.ndarray:
        return x * (self.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)

    def erf(self, x: np.ndarray) -> np.ndarray:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)
