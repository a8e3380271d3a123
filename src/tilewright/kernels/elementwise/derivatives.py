"""The activations' gradients, as elementwise functions of the forward input `x` or result `y`, and of `dy`.

Where an activation has a corner, its gradient there is the one that oneDNN and PyTorch give. Where it is flat, the
gradient is 0 even if `dy` is not finite.
"""

import math
from collections.abc import Callable
from typing import Any

DERIVATIVES: dict[str, Callable[..., Any]] = {}

# From here on, each smooth activation's slope is 0 or 1 in float64. Without a limit, infinity would give 0 x infinity.
_SATURATED = 800.0


def _derivative(definition: Callable[..., Any]) -> Callable[..., Any]:
    DERIVATIVES[definition.__name__] = definition
    return definition


def _is_at_most(m: Any, x: Any, limit: float) -> Any:
    """x <= limit. A comparison with 0 reads the bits, so that it holds in a kernel that flushes subnormals too."""
    if limit != 0:
        return x <= limit
    return (m.bits(x) <= 0) & m.equal(x, x)


def _bounded(m: Any, x: Any) -> Any:
    return m.at_most(m.at_least(x, -_SATURATED), _SATURATED)


@_derivative
def relu_gradient(m: Any, x: Any, dy: Any) -> Any:
    return m.where(_is_at_most(m, x, 0), 0, dy)


@_derivative
def leaky_relu_gradient(m: Any, x: Any, dy: Any, slope: float) -> Any:
    return m.where(_is_at_most(m, x, 0), dy * slope, dy)


@_derivative
def clamp_gradient(m: Any, x: Any, dy: Any, low: float, high: float) -> Any:
    return m.where(_is_at_most(m, x, low) | _is_at_most(m, -x, -high), 0, dy)


@_derivative
def abs_gradient(m: Any, x: Any, dy: Any) -> Any:
    return m.where(_is_at_most(m, m.abs(x), 0), 0, m.where(_is_at_most(m, x, 0), -dy, dy))


@_derivative
def elu_gradient(m: Any, x: Any, dy: Any, scale: float) -> Any:
    return m.where(_is_at_most(m, x, 0), dy * (m.exp(x) * scale), dy)


@_derivative
def elu_gradient_from_result(m: Any, y: Any, dy: Any, scale: float) -> Any:
    return m.where(_is_at_most(m, y, 0), dy * (y + scale), dy)


@_derivative
def hardsigmoid_gradient(m: Any, x: Any, dy: Any, slope: float, shift: float) -> Any:
    line = x * slope + shift
    return m.where((line <= 0) | (line >= 1), 0, dy * slope)


@_derivative
def hardswish_gradient(m: Any, x: Any, dy: Any) -> Any:
    return m.where(x <= -3, 0, m.where(x >= 3, dy, dy * m.fma(x, 1 / 3, 0.5)))


@_derivative
def sigmoid_gradient(m: Any, x: Any, dy: Any) -> Any:
    # The slope is even, and on the negative side 1 - sigmoid does not cancel.
    return sigmoid_gradient_from_result(m, m.gate(-m.abs(x)), dy)


@_derivative
def sigmoid_gradient_from_result(m: Any, y: Any, dy: Any) -> Any:
    return dy * (y * (1.0 - y))


@_derivative
def tanh_gradient(m: Any, x: Any, dy: Any) -> Any:
    """tanh(x) is 2 sigmoid(2 x) - 1."""
    return sigmoid_gradient(m, x + x, dy) * 4.0


@_derivative
def tanh_gradient_from_result(m: Any, y: Any, dy: Any) -> Any:
    return dy * ((1.0 - y) * (1.0 + y))


@_derivative
def sqrt_gradient(m: Any, x: Any, dy: Any) -> Any:
    return sqrt_gradient_from_result(m, m.sqrt(x), dy)


@_derivative
def sqrt_gradient_from_result(m: Any, y: Any, dy: Any) -> Any:
    return dy / (y + y)


@_derivative
def softplus_gradient(m: Any, x: Any, dy: Any, slope: float) -> Any:
    return dy * m.gate(x * slope)


@_derivative
def silu_gradient(m: Any, x: Any, dy: Any) -> Any:
    gate = m.gate(x)
    return dy * (gate * m.fma(_bounded(m, x), 1.0 - gate, 1.0))


@_derivative
def gelu_gradient(m: Any, x: Any, dy: Any) -> Any:
    """The slope is the normal distribution at x, plus x times its density."""
    x = _bounded(m, x)
    distribution = m.fma(m.erf(x * math.sqrt(0.5)), 0.5, 0.5)
    density = m.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return dy * m.fma(x, density, distribution)


@_derivative
def gelu_tanh_gradient(m: Any, x: Any, dy: Any) -> Any:
    """The activation is x sigmoid(u), where u is a cubic in x."""
    x = _bounded(m, x)
    scaled = x * math.sqrt(8 / math.pi)
    gate = m.gate(scaled * m.fma(x * x, 0.044715, 1.0))
    x_times_slope_of_u = scaled * m.fma(x * x, 3 * 0.044715, 1.0)
    return dy * (gate * m.fma(x_times_slope_of_u, 1.0 - gate, 1.0))


@_derivative
def mish_gradient(m: Any, x: Any, dy: Any) -> Any:
    """With e = exp(x) and n = e (e + 2), the activation is x n / (n + 2). Its slope rounds to 1 from x = 22 on."""
    x = m.at_most(_bounded(m, x), 22)
    e = m.exp(x)
    n = e * (e + 2)
    reciprocal = 1.0 / (n + 2)
    return dy * (m.fma(x * 4.0, e * (e + 1) * reciprocal, n) * reciprocal)
