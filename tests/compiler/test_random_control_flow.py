"""Seeded models of nested control flow give ONNX Runtime's results, at several sizes in turn."""

import os

import numpy as np
import pytest

import tilewright as tw
from tests.compiler.random_control_flow import random_model
from tests.models import onnx_runtime

SEEDS = range(40 * int(os.environ.get("TEST_SEEDS", 1)))
# The rows of `x` and of `y`. The first sizes come again, when the model has met the others.
SIZES = [(3, 2), (5, 4), (1, 0), (0, 3), (3, 2)]


def small_integers(rng, *shape):
    """Floats in one of several layouts."""
    x = rng.integers(-3, 4, shape).astype(np.float32)
    layouts = [x, x, np.asfortranarray(x), x[::-1], np.repeat(x, 2, -1)[..., ::2]]
    return layouts[rng.integers(len(layouts))]


def random_inputs(rng, x_rows, y_rows):
    return {
        "x": small_integers(rng, x_rows, 4),
        "y": small_integers(rng, y_rows, 4),
        "row": small_integers(rng, 4),
        "count": np.array(rng.integers(0, 4)),
        "flag": np.array(rng.random() < 0.5),
    }


def assert_same(result, expected, name):
    if isinstance(expected, list):
        for item, expected_item in zip(result, expected, strict=True):
            assert_same(item, expected_item, name)
    else:
        np.testing.assert_array_equal(result, expected, name, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_nested_control_flow_matches_onnx_runtime(seed):
    source = random_model(seed)
    model = tw.load(source.SerializeToString(), threads=1)
    rng = np.random.default_rng(seed)
    cases = [random_inputs(rng, *sizes) for sizes in SIZES]
    # All the runs come first, so that a result that a later run overwrites is noticed.
    runs = [model.run(inputs) for inputs in cases]
    for inputs, results in zip(cases, runs):
        for name, expected in onnx_runtime(source, inputs).items():
            assert_same(results[name], expected, name)
