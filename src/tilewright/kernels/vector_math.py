"""The primitives that elementwise functions are written in, once for kernels and once for NumPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.jit import FLOAT32, FLOAT64, INT32, Builder, Value

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # The high part has 9 bits, so n * high is exact.
_ROUNDER = 1.5 * 2**23  # Adding this leaves a float32 with no fraction, and its integer in the low bits.

# Least-squares fits at Chebyshev nodes, lowest power first. tests/kernels/test_functions.py bounds their errors.
_EXP = (1.0, 0.9999995, 0.49999136, 0.16668122, 0.0418993, 0.008261362)
_TANH = (1.0, -0.33332562, 0.13312599, -0.0521884, 0.015580099)
_LOG = (2.0, 0.66666776, 0.3997728, 0.29878175)
_ERF_NEAR = (1.1283791, -0.3761232, 0.112801306, -0.02670995, 0.0049160235, -0.0005625396)
_ERF_FAR = (-0.00075462816, -1.1253767, -0.64104736, -0.10053505, 0.02058317, -0.0026282424, 0.00015327828)


class VectorMath:
    """The primitives as vector code. In float32 the common functions are polynomials; the rest call the C library."""

    def __init__(self, k: Builder) -> None:
        self.k = k
        self.where, self.at_least, self.at_most, self.fma = k.select, k.maximum, k.minimum, k.fma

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
        big, size = 2.0 ** np.finfo(x.dtype).nmant, self.abs(x)
        return self.where(size < big, self.copysign(size + big - big, x), x)

    def quotient(self, x: Value, y: Value) -> Value:
        """Integer division toward zero. It gives 0 for a divisor of 0, and never traps."""
        if x.dtype.kind == "u":
            return self.where(y.equals(0), 0, x // self.at_least(y, 1))
        return self.where((y + 1).within(3), x * y, x // self.where((y + 1).within(3), 1, y))

    def library(self, name: str, *arguments: Value) -> Value:
        """A function of the C library, in float64, one lane at a time."""
        k, first = self.k, arguments[0]
        lanes = k.local(FLOAT64, len(arguments), first.lanes)
        for number, argument in enumerate(arguments):
            lanes.store(number, 0, value=argument.astype(FLOAT64))
        with k.loop(first.lanes) as lane:
            lanes.store(0, lane, value=k.call(name, [lanes.load(n, lane) for n in range(len(arguments))], FLOAT64))
        return lanes.vector(0, 0, lanes=first.lanes).astype(first.dtype)

    def exp(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("exp", x)
        fraction, shifted = self._split_exp(self.at_most(self.at_least(x, -104.0), 89.0))
        # Two factors, because a power from -150 to 128 does not fit one exponent.
        power = shifted - int(np.float32(_ROUNDER).view(np.int32))
        return fraction * _two_to(power >> 1) * _two_to(power - (power >> 1))

    def sigmoid(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return 1.0 / (self.exp(-x) + 1.0)
        # At 88.7 the power is 128, whose factor is infinity, so the result is exactly 0 from there on.
        fraction, shifted = self._split_exp(self.at_most(self.at_least(-x, -80.0), 88.7))
        return 1.0 / self.fma(fraction, _two_to(shifted), 1.0)

    def tanh(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("tanh", x)
        size = self.abs(x)
        far = self.copysign(self.fma(self.sigmoid(size * -2.0), -2.0, 1.0), x)
        return self.where(size < 0.6, x * self._polynomial(_TANH, x * x), far)

    def erf(self, x: Value) -> Value:
        if x.dtype != FLOAT32:
            return self.library("erf", x)
        # Beyond 1, log(1 - erf) is smooth enough for a short polynomial. From 4 on, erf rounds to 1.
        size = self.at_most(self.abs(x), 4.0)
        fraction, shifted = self._split_exp(self._polynomial(_ERF_FAR, size))
        far = self.copysign(self.fma(-fraction, _two_to(shifted), 1.0), x)
        return self.where(size < 1.0, x * self._polynomial(_ERF_NEAR, x * x), far)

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

    def _split_exp(self, x: Value) -> tuple[Value, Value]:
        """exp(x) as fraction * 2^power. The power is in the low bits of the second result."""
        shifted = self.fma(x, 1 / math.log(2), _ROUNDER)
        power = shifted - _ROUNDER
        rest = self.fma(power, -_LN2_LOW, self.fma(power, -_LN2_HIGH, x))
        return self._polynomial(_EXP, rest), shifted.reinterpret(INT32)

    def _polynomial(self, coefficients: Sequence[float], x: Value) -> Value:
        result = x.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.fma(result, x, coefficient)
        return result


def _two_to(power: Value) -> Value:
    return ((power + 127) << 23).reinterpret(FLOAT32)


class NumpyMath:
    """The primitives on NumPy arrays, to fold constants and shape arithmetic without compiling a kernel."""

    where, full_like = staticmethod(np.where), staticmethod(np.full_like)
    at_least, at_most = np.maximum, np.minimum
    equal, abs, sqrt, copysign, rint = np.equal, np.abs, np.sqrt, np.copysign, np.rint
    exp, log, tanh = np.exp, np.log, np.tanh

    def fma(self, x: np.ndarray, y: Any, z: Any) -> np.ndarray:
        return x * y + z

    def quotient(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (x - np.fmod(x, y)) // y

    def library(self, name: str, *arguments: np.ndarray) -> np.ndarray:
        return getattr(np, name)(*(array.astype(FLOAT64) for array in arguments)).astype(arguments[0].dtype)

    def sigmoid(self, x: np.ndarray) -> np.ndarray:
        return 1 / (np.exp(-x) + 1)

    def erf(self, x: np.ndarray) -> np.ndarray:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)
