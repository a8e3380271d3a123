"""Batch norm in training mode, against its formulas in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.ops.gradients.running import channels_last, executable, op, run
from tests.reference import random

NCX = {"epsilon": 1e-3, "data_format": "NCX"}


def vectors(channels, dtype=np.float32):
    """A running mean and variance, a scale and a shift."""
    return list(np.random.default_rng(1).uniform(0.5, 2, (4, channels)).astype(dtype))


def standardised(x):
    """The NCX tensor as float64 [pixel, channel], standardised, and its mean and variance."""
    rows = as_rows(x)
    return (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-3), rows.mean(0), rows.var(0)


def as_rows(x):
    return np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]).astype(np.float64)


def check_both_ways(x, tolerance=2e-6):
    old_mean, old_variance, scale, shift = vectors(x.shape[1], x.dtype)
    normal, mean, variance = standardised(x)
    y, *statistics = run("BatchNormForwardTraining", [x, old_mean, old_variance, scale, shift], 5, momentum=0.9, **NCX)
    assert_allclose(as_rows(y), normal * scale + shift, rtol=tolerance, atol=tolerance)
    expected = [0.9 * old_mean + 0.1 * mean, 0.9 * old_variance + 0.1 * variance, mean, variance]
    assert_allclose(statistics, expected, rtol=tolerance, atol=tolerance)

    dy = np.random.default_rng(2).standard_normal(x.shape).astype(x.dtype)
    dx, dscale, dshift = run("BatchNormTrainingBackward", [x, dy, *statistics[2:], scale], 3, **NCX)
    # The backward pass is given the rounded mean.
    normal = (as_rows(x) - statistics[2]) / np.sqrt(variance + 1e-3)
    dy = as_rows(dy)
    centred = dy - dy.mean(0) - normal * (dy * normal).mean(0)
    factor = scale / np.sqrt(variance + 1e-3)
    assert_allclose(as_rows(dx), centred * factor, rtol=tolerance, atol=tolerance * factor.max())
    assert_allclose([dscale, dshift], [(dy * normal).sum(0), dy.sum(0)], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(3, 1, 5), (2, 37, 9, 11), (150, 64), (1, 7, 2, 3, 4)])
def test_both_passes_follow_the_formulas(target, shape):
    check_both_ways(channels_last(random(*shape)))


def test_float64_keeps_its_digits():
    check_both_ways(random(2, 11, 9, 11).astype(np.float64), 1e-12)


def test_a_large_mean_and_an_outlier_lose_no_digits():
    x = random(4, 5, 30, 30) + np.float32(1e4)
    x[0, 0, 0, 0] = 0
    check_both_ways(x)


def test_the_bits_depend_on_neither_threads_nor_layout():
    x = random(4, 40, 31, 33)
    parameters = vectors(40)
    results = []
    for threads, layout in ((1, np.asarray), (3, channels_last)):
        forward = run("BatchNormForwardTraining", [layout(x), *parameters], 5, threads, **NCX)
        backward = run("BatchNormTrainingBackward", [layout(x), layout(x[::-1]), *forward[3:]], 3, threads, **NCX)
        results.append([*forward, *backward])
    for one, other in zip(*results):
        assert_array_equal(one, other)


def test_torchs_statistics():
    x = random(2, 5, 3, 4)
    old_mean, old_variance, *_ = vectors(5)
    normal, mean, variance = standardised(x)
    y, _, running, _, spread = run("BatchNormForwardTraining", [x, old_mean, old_variance], 5, like_torch=True, **NCX)
    assert_allclose(as_rows(y), normal, atol=1e-6)
    assert_allclose(running, (old_variance + as_rows(x).var(0, ddof=1)) / 2, rtol=1e-6)
    assert_allclose(spread, (variance + 1e-3) ** -0.5, rtol=1e-6)
    given = [x, x * x, mean.astype(np.float32)]
    (found,) = run("BatchNormTrainingBackward", [*given, spread], like_torch=True, **NCX)
    assert_allclose(found, run("BatchNormTrainingBackward", [*given, variance.astype(np.float32)], **NCX)[0], atol=1e-6)


def test_an_empty_batch_has_no_statistics_and_gradients_of_zero():
    x = np.zeros((0, 3, 4), np.float32)
    assert np.isnan(run("BatchNormForwardTraining", [x, *vectors(3)], 5, **NCX)[3:]).all()
    assert not np.any(run("BatchNormTrainingBackward", [x, x, *vectors(3)[:2]], 3, **NCX)[1:])


def test_a_residual_and_an_activation_join_the_last_pass(plans):
    x = random(2, 6, 6, 16)
    norm = op("BatchNormForwardTraining", [0, 1, 2], range(3, 8), epsilon=1e-3)
    compiled = executable([norm, op("Add", [3, 0], [8]), op("ReLU", [8], [9])], 3, [9, 6])
    inputs = [x, *vectors(16)[:2]]
    normal, _, _ = standardised(np.moveaxis(x, -1, 1))
    assert_allclose(compiled.run(inputs)[0], np.maximum(normal.reshape(x.shape) + x, 0), atol=1e-6)
    assert (norm.kind, "Add", "ReLU") in [step.ops for step in plans[-1].template.steps]


def test_wrong_shapes_are_refused():
    x = random(2, 3, 4)
    with pytest.raises(tw.InvalidArgumentError, match=r"the variance has shape \(4,\), but .* has 3 channels"):
        run("BatchNormForwardTraining", [x, random(3), random(4)], **NCX)
    with pytest.raises(tw.InvalidArgumentError, match=r"dy has shape \(2, 3, 5\), but .* has shape \(2, 3, 4\)"):
        run("BatchNormTrainingBackward", [x, random(2, 3, 5), random(3), random(3)], **NCX)
