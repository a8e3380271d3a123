"""Each elementwise function, as vector code and as folded by NumPy, against a float64 reference."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tests.launch import launch
from tilewright.jit.kernel import trace
from tilewright.kernels.elementwise.apply import Access, elementwise
from tilewright.kernels.elementwise.derivatives import DERIVATIVES
from tilewright.kernels.elementwise.formula import Formula, result_type
from tilewright.kernels.elementwise.functions import FUNCTIONS

EPSILON = 2.0**-23
SMALLEST = 2.0**-149
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan]
# Every exponent of both signs, subnormals included, and then densely where the polynomials meet and saturate.
EVERYWHERE = np.concatenate(
    [
        np.arange(0, 2**32, 65_521, dtype=np.uint32).view(np.float32),
        np.linspace(-6, 6, 50_001, dtype=np.float32),
        np.linspace(-110, 110, 20_001, dtype=np.float32),
        np.float32([*SPECIAL, np.finfo(np.float32).max, np.finfo(np.float32).min, SMALLEST]),
    ]
)

# The reference, and the bounds in float32: the error is at most relative * EPSILON * |reference| + absolute.
UNARY = {
    "identity": (lambda x: x, 0, 0),
    "negate": (np.negative, 0, 0),
    "abs": (np.abs, 0, 0),
    "relu": (lambda x: np.maximum(x, 0), 0, 0),
    "relu6": (lambda x: np.clip(x, 0, 6), 0, 0),
    "square": (np.square, 0.5, SMALLEST),
    "reciprocal": (np.reciprocal, 0.5, SMALLEST),
    "sqrt": (np.sqrt, 0.5, 0),
    "leaky_relu": (lambda x: np.where(x < 0, 0.01 * x, x), 1, SMALLEST),
    "exp": (np.exp, 2, SMALLEST),
    "log": (np.log, 2, 0),
    "erf": (special.erf, 2, SMALLEST),
    "tanh": (np.tanh, 2, 0),
    "sigmoid": (special.expit, 3, SMALLEST),
    # Below -88, exp(-x) overflows and the result is 0, as in PyTorch.
    "silu": (lambda x: x * special.expit(x), 3, 1e-36),
    "floor": (np.floor, 0, 0),
    "ceil": (np.ceil, 0, 0),
    "round": (np.rint, 0, 0),
    "sign": (np.sign, 0, 0),
    "thresholded_relu": (lambda x: np.where(x <= 1, 0, x), 0, 0),
    "softsign": (lambda x: x / (1 + np.abs(x)), 1, 0),
    "expm1": (np.expm1, 4, 0),
    "elu": (lambda x: np.where(x < 0, np.expm1(x), x), 4, 0),
    "celu": (lambda x: np.where(x < 0, np.expm1(x), x), 4, 0),
    "log1p": (np.log1p, 3, 0),
    "softplus": (lambda x: np.logaddexp(x, 0), 4, SMALLEST),
    "mish": (lambda x: x * np.tanh(np.logaddexp(x, 0)), 4, 100 * SMALLEST),
    # These cancel on the negative side, where only an absolute bound can hold.
    "gelu": (lambda x: x * special.ndtr(x), 2, 2e-7),
    "gelu_tanh": (lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), 2, 2e-7),
    "hardsigmoid": (lambda x: np.clip(x / 6 + 0.5, 0, 1), 1, 6e-8),
    "hardswish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 2, 2e-7),
}
# A float64 result, rounded once more.
LIBRARY = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
UNARY |= {name: (getattr(np, name), 0.501, SMALLEST) for name in LIBRARY}

BINARY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "squared_difference": lambda x, y: np.square(x - y),
    "remainder": np.fmod,
    "modulo": np.mod,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
}
LOGICAL = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}

WORKED_EXAMPLES = [
    ("not", [[True, False]], (), [False, True]),
    ("where", [[True, False], [1.0, np.nan], [np.nan, 4.0]], (), [1.0, 4.0]),
    ("cast", [[-2.75, 0.5, 7.0]], (np.dtype(np.int32),), [-2, 0, 7]),
    ("cast", [[0.0, -0.5, np.nan]], (np.dtype(bool),), [False, True, True]),
    ("affine", [[1.0, -2.0, np.nan]], (3.0, 0.5), [3.5, -5.5, np.nan]),
    ("multiply_add", [[1.5, -2.0], [2.0, 3.0], [1.0, 0.5]], (), [4.0, -5.5]),
    ("multiply_add", [[1, -2], [2, 3], [1, 5]], (), [3, -1]),
    ("at_least", [[-np.inf, 3.0, np.nan]], (2.0,), [2.0, 3.0, np.nan]),
    ("at_most", [[np.inf, 1.0, np.nan]], (2.0,), [2.0, 1.0, np.nan]),
    ("leaky_relu", [[-8.0, 8.0]], (0.25,), [-2.0, 8.0]),
    ("hardsigmoid", [[-8.0, 1.0, 8.0]], (0.25, 0.125), [0.0, 0.375, 1.0]),
    ("affine", [[4, -3]], (0.5, 0.0), [2, -1]),
    ("affine", [[2**60 + 1]], (2.0, 1.0), [2**61 + 3]),
    ("one", [[np.nan, 0.0]], (), [1.0, 1.0]),
    ("clamp", [[-9.0, 0.5, np.inf, np.nan]], (-1.0, 2.0), [-1.0, 0.5, 2.0, np.nan]),
    ("selu", [[-np.inf, 2.0, np.nan]], (2.0, 3.0), [-6.0, 6.0, np.nan]),
    ("swish", [[3.0, np.nan]], (0.0,), [1.5, np.nan]),
    ("shrink", [[-3.0, 1.0, 2.0, np.nan]], (0.5, 1.0), [-2.5, 0.0, 1.5, np.nan]),
    ("atan2", [[0.0, 0.0, -1.0, np.nan], [0.0, -1.0, 0.0, 1.0]], (), [0.0, np.pi, -np.pi / 2, np.nan]),
    ("sign", [np.uint8([0, 200])], (), [0, 1]),
    ("is_nan", [[np.nan, np.inf]], (), [True, False]),
    ("is_inf", [[-np.inf, np.inf, np.nan]], (True, False), [True, False, False]),
    ("finite_or_zero", [[-np.inf, 2.0, np.nan]], (), [0.0, 2.0, 0.0]),
    ("unmask", [[-np.inf, np.inf, np.nan]], (), [0.0, np.inf, np.nan]),
    ("divide_or_zero", [[1.0, 1.0], [0.0, 4.0]], (), [0.0, 0.25]),
    ("power", [[3, -1, -1, 2, 0], [39, -3, 2**40, -1, 0]], (), [3**39, -1, 1, 0, 1]),
    ("power", [np.int32([9, 2]), np.float32([0.5, 10])], (), [3, 1024]),
    ("fixed_power", [[16.0, 0.0]], (-0.75,), [0.125, np.inf]),
    ("fixed_power", [[-2.0]], (11.0,), [-2048.0]),
    ("shift_left", [np.int8([1, 1, 1]), np.int8([7, 8, -1])], (), [-128, 0, 0]),
    ("shift_right", [np.int8([-8, -8, 8]), np.int8([2, 9, 9])], (), [-2, -1, 0]),
    ("shift_right", [np.uint8([255, 255]), np.uint8([7, 8])], (), [1, 0]),
    ("quantise", [[1.0, 3.0, 1e9, np.nan], [2.0] * 4, [1] * 4], (np.dtype(np.int8), False), [1, 3, 127, -128]),
    ("quantise", [[1.0, 3.0, -1e9], [2.0] * 3, [1] * 3], (np.dtype(np.uint8), True), [2, 2, 0]),
    ("nearest_level", [[0.5, 1.5, 254.5, 1e30, -np.inf, np.nan]], (np.dtype(np.uint8),), [0, 2, 254, 255, 0, 0]),
    (
        "nearest_level_between",
        [[0.5, 1.5, -9.0, 99.0], [-2.0] * 4, [6.0] * 4, [3.0] * 4],
        (np.dtype(np.uint8),),
        [3, 5, 1, 9],
    ),
    ("flip_sign", [np.int8([-128, 0, 127])], (np.dtype(np.uint8),), [0, 128, 255]),
    ("flip_sign", [np.uint8([0, 128, 255])], (np.dtype(np.int8),), [-128, 0, 127]),
    ("scale_and_add", [np.uint8([0, 255]), np.float32([2, 2]), np.float32([1, -1])], (), [1.0, 509.0]),
    (
        "look_up",
        [np.uint8([0, 133, 255]), np.tile(np.arange(256, dtype=np.uint8)[::-1], 3).view("V256")],
        (),
        [255, 122, 0],
    ),
    ("zero", [[np.inf, 3.0]], (), [0.0, 0.0]),
    ("dequantise", [np.uint8([0, 255]), [0.5, 0.5], np.uint8([200, 1])], (), [-100.0, 127.0]),
    ("abs", [[-3, 0, 3]], (), [3, 0, 3]),
    ("divide", [[1.0, -1.0, 0.0, 3.0], [0.0, 0.0, 0.0, 4.0]], (), [np.inf, -np.inf, np.nan, 0.75]),
    ("divide", [[7, -7, 7, 7, -7, -(2**63)], [2, 2, -2, 0, 1, -1]], (), [3, -3, -3, 0, -7, -(2**63)]),
    ("divide", [np.uint8([255, 255, 7]), np.uint8([2, 255, 0])], (), [127, 1, 0]),
]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def both_ways(formula, *inputs):
    """The formula's value by a kernel, and by NumPy."""
    out = np.empty(inputs[0].size, result_type(formula, tuple(x.dtype for x in inputs)))
    layout = tuple((x.dtype, Access.CONTIGUOUS) for x in inputs)
    arrays = {f"x{number}": x for number, x in enumerate(inputs)}
    launch(elementwise, formula, layout, 1, out=out, rows=1, columns=out.size, total_rows=1, **arrays)
    return out, formula.compute(*inputs)


def test_no_function_is_left_untested():
    assert FUNCTIONS.keys() - DERIVATIVES == {*UNARY, *BINARY, *LOGICAL, *(example[0] for example in WORKED_EXAMPLES)}


@pytest.mark.parametrize("name", UNARY)
def test_float32_is_within_its_bound_everywhere(target, name):
    reference, relative, absolute = UNARY[name]
    expected = reference(EVERYWHERE.astype(np.float64))
    expected = np.where(np.isinf(expected.astype(np.float32)), expected * np.inf, expected)
    result, _ = both_ways(Formula.of(name), EVERYWHERE)
    assert result.dtype == np.float32
    assert np.isnan(result[np.isnan(EVERYWHERE)]).all()
    assert_allclose(result, expected, rtol=relative * EPSILON, atol=absolute, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_float64_keeps_its_precision(name):
    x = np.concatenate([np.linspace(-30, 30, 1001), np.linspace(-1, 1, 101), SPECIAL])
    for result in both_ways(Formula.of(name), x):
        assert_allclose(result, UNARY[name][0](x), rtol=1e-14, atol=1e-15, equal_nan=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_equal_numpys_on_every_pair(name, dtype):
    if dtype is np.float32:
        numbers = np.array([*SPECIAL, 1, -1.5, 1e-40, 3e38], dtype)
    else:
        numbers = np.array([0, 1, 2, 100, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(numbers, numbers))
    for result in both_ways(Formula.of(name, 2), x, y):
        assert_array_equal(result, BINARY[name](x, y), strict=True)


@pytest.mark.parametrize("name", LOGICAL)
def test_logical_functions_follow_their_truth_tables(target, name):
    x, y = np.tile([False, False, True, True], 9), np.tile([False, True], 18)
    for result in both_ways(Formula.of(name, 2), x, y):
        assert_array_equal(result, LOGICAL[name](x, y), strict=True)


@pytest.mark.parametrize(("name", "inputs", "parameters", "expected"), WORKED_EXAMPLES)
def test_worked_examples(name, inputs, parameters, expected):
    for result in both_ways(Formula.of(name, len(inputs), *parameters), *map(np.array, inputs)):
        assert_array_equal(result, expected)


def test_a_float32_power_is_cs_rounded_once(target):
    exponents = np.float32([*SPECIAL, 1, -1, 2, 3, -3, 0.3, -2.2, 41.5, 1001, 1e-30, 3e38])
    bases = np.concatenate([EVERYWHERE[::37], np.float32([*SPECIAL, 1, -1, 1.01, SMALLEST])])
    x, y = (grid.ravel() for grid in np.meshgrid(bases, exponents))
    result, _ = both_ways(Formula.of("power", 2), x, y)
    expected = np.power(x.astype(np.float64), y).astype(np.float32)
    assert_allclose(result, expected, rtol=EPSILON, atol=SMALLEST)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_to_16_bits_rounds_as_numpy_does(target, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    x = np.concatenate([EVERYWHERE, every[1:] / 2 + every[:-1] / 2, np.float32([65519.9, 65520])])
    for result in both_ways(Formula.of("cast", 1, np.dtype(dtype)), x):
        assert_array_equal(result, x.astype(dtype).astype(np.float32), strict=True)


@pytest.mark.parametrize("formula", [Formula.of("power", 2), *(Formula.of("fixed_power", 1, n) for n in (2.0, 0.3))])
def test_a_float32_power_calls_no_library(target, formula):
    layout = ((np.dtype(np.float32), Access.CONTIGUOUS),) * formula.arity
    assert not re.search(r"^declare .* @(?!llvm\.)", trace(target, elementwise, formula, layout, 1).module(), re.M)


def test_a_chain_takes_each_links_operands_in_order(target):
    x, y, z = np.random.default_rng(0).normal(size=(3, 37)).astype(np.float32)
    formula = Formula.of("subtract", 2).then(Formula.of("relu")).then(Formula.of("divide", 2))
    for result in both_ways(formula, x, y, z):
        assert_array_equal(result, np.maximum(x - y, 0) / z, strict=True)
