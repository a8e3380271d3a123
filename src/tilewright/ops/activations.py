"""The activation functions as ops."""

from tilewright.ops.elementwise import Unary, declare
from tilewright.ops.rules import NUMBERS

declare(Unary, "GELU", "gelu")
declare(Unary, "HardSwish", "hardswish")
declare(Unary, "LeakyReLU", "leaky_relu", alpha=0.01)
declare(Unary, "ReLU", "relu", NUMBERS)
declare(Unary, "ReLU6", "relu6")
declare(Unary, "Sigmoid", "sigmoid")
declare(Unary, "SiLU", "silu")
declare(Unary, "Tanh", "tanh")
