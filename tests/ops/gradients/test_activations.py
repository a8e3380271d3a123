"""The activations' gradients, against slopes of the activations in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import tilewright as tw
from tests.ops.gradients.running import executable, op, run
from tests.reference import random
from tilewright.kernels.elementwise.derivatives import DERIVATIVES
from tilewright.ops import KINDS

ACTIVATIONS = [
    ("Abs", {}, np.abs),
    ("Clamp", {"min": 0.0, "max": 6.0}, lambda x: np.clip(x, 0, 6)),
    ("Elu", {"alpha": 1.5}, lambda x: np.where(x > 0, x, 1.5 * np.expm1(x))),
    ("GELU", {}, lambda x: x * special.ndtr(x)),
    ("GELU", {"mode": "gelu_tanh"}, lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
    ("HardSigmoid", {"alpha": 0.25, "beta": 0.5}, lambda x: np.clip(x / 4 + 0.5, 0, 1)),
    ("HardSwish", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ("LeakyReLU", {"alpha": 0.25}, lambda x: np.where(x > 0, x, x / 4)),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
    ("ReLU", {}, lambda x: np.maximum(x, 0)),
    ("SiLU", {}, lambda x: x * special.expit(x)),
    ("Sigmoid", {}, special.expit),
    ("SoftPlus", {"beta": -2.0}, lambda x: np.logaddexp(-2 * x, 0) / -2),
    ("Sqrt", {}, np.sqrt),
    ("Tanh", {}, np.tanh),
]


def forms(kind):
    """Whether the op reads the result, for each of its forms, and the attribute that says so."""
    if hasattr(KINDS[kind], "use_dst"):
        return [(True, {}), (False, {"use_dst": False})]
    return [(False, {})]


def test_no_derivative_is_left_untested():
    operators = [
        KINDS[f"{name}Backward"](**attributes, **form)
        for name, attributes, _ in ACTIVATIONS
        for _, form in forms(f"{name}Backward")
    ]
    assert {operator.formula(None, None).terms[0].function for operator in operators} == DERIVATIVES.keys()


@pytest.mark.parametrize(("name", "attributes", "activation"), ACTIVATIONS, ids=[case[0] for case in ACTIVATIONS])
def test_a_gradient_is_dy_times_the_slope(name, attributes, activation):
    # No point lies at a corner.
    x = np.arange(0 if name == "Sqrt" else -30, 30, 1 / 16) + 1 / 32
    dy = random(x.size)
    slope = (activation(x + 1e-6) - activation(x - 1e-6)) / 2e-6
    for reads_result, form in forms(f"{name}Backward"):
        first = activation(x) if reads_result else x
        (found,) = run(f"{name}Backward", [first.astype(np.float32), dy], **attributes, **form)
        assert_allclose(found, dy * slope, rtol=1e-6, atol=4e-6)
        folded = KINDS[f"{name}Backward"](**attributes, **form).evaluate(first, dy.astype(np.float64))
        assert_allclose(folded, dy * slope, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "attributes", "x", "slopes"),
    [
        ("ReLUBackward", {}, [0, -0.0, 1e-45, -1e-45, np.nan, -np.nan], [0, 0, 1, 0, 1, 1]),
        ("ClampBackward", {"min": 0.0, "max": 6.0}, [0, 6, 1e-45, np.inf], [0, 0, 1, 0]),
        ("AbsBackward", {}, [0, -0.0, -1e-45, 1e-45], [0, 0, -1, 1]),
        ("HardSwishBackward", {}, [-3, 3, -np.inf, np.inf], [0, 1, 0, 1]),
        ("SiLUBackward", {}, [-np.inf, np.inf, np.nan], [0, 1, np.nan]),
        ("GELUBackward", {}, [-np.inf, np.inf, np.nan], [0, 1, np.nan]),
        ("GELUBackward", {"mode": "gelu_tanh"}, [-np.inf, np.inf, np.nan], [0, 1, np.nan]),
        ("MishBackward", {}, [-np.inf, np.inf, np.nan], [0, 1, np.nan]),
    ],
)
def test_corners_and_extremes(kind, attributes, x, slopes):
    (found,) = run(kind, [np.float32(x), np.ones(len(x), np.float32)], **attributes)
    assert_allclose(found, slopes, rtol=2e-7)


def test_a_gradient_joins_a_product_and_still_sees_subnormals(target, plans):
    y = np.tile(np.float32([1e-40, 0, 2, -1e-40]), (3, 5))
    left = np.ones((3, 7), np.float32)
    right = np.ones((7, 20), np.float32)
    compiled = executable([op("MatMul", [0, 1], [3]), op("ReLUBackward", [2, 3], [4])], 3, [4])
    assert_array_equal(compiled.run([left, right, y])[0], 7 * (y > 0))
    assert ("MatMul", "ReLUBackward") in [step.ops for step in plans[-1].template.steps]


def test_a_dy_of_another_shape_or_type_is_refused():
    with pytest.raises(tw.InvalidArgumentError, match=r"dy has shape \(1, 4\), but .* has shape \(3, 4\)"):
        run("ReLUBackward", [random(3, 4), random(1, 4)])
    with pytest.raises(tw.InvalidArgumentError, match="dy is float64, but must be float32"):
        run("ReLUBackward", [random(3, 4), np.ones((3, 4))])
