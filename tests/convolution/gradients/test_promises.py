"""The promises on accuracy, NaN and same bits, for the weights' gradient."""

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.gradients.cases import true_gradients
from tests.reference import assert_close, random

WEIGHT = random(32, 32, 3, 3)
ALGORITHMS = ("auto", "winograd4")


def images():
    return random(2, 32, 28, 28, seed=1), random(2, 32, 28, 28, seed=2)


def gradient(dy, x, algorithm, weight=WEIGHT, **keywords):
    return tw.conv_grad(dy, x, weight, only="weight", padding=1, algorithm=algorithm, **keywords).weight


def assert_within_own_terms(dy, x):
    expected = true_gradients(dy, x, WEIGHT, padding=1)[1]
    terms = true_gradients(np.abs(dy), np.abs(x), WEIGHT, padding=1)[1].max(axis=0)
    for algorithm in ALGORITHMS:
        assert (np.abs(gradient(dy, x, algorithm) - expected) <= 1e-3 * terms).all()


def algorithms_of(plans):
    return [step.algorithm for plan in plans for step in plan.template.steps if step.flops]


def test_ordinary_data_keeps_winograds_sums(plans):
    dy, x = images()
    x = x.clip(0)
    x[:, 5] = 0
    result = gradient(dy, x, "auto")
    assert algorithms_of(plans) == ["winograd4"] and not result[:, 5].any()
    gradient(dy, x, "auto", exact=True)
    assert algorithms_of(plans)[1:] == ["direct"]


@pytest.mark.parametrize("channels", [slice(3, 4), slice(None)])
@pytest.mark.parametrize("value", [1e9, -3e38])
def test_a_masked_no_data_pixel_harms_nothing(target, channels, value):
    dy, x = images()
    x[0, channels, 9, 10] = value
    dy[0, :, 8:11, 9:12] = 0
    assert_within_own_terms(dy, x)


@pytest.mark.parametrize("scale", [1, 1e-24])
def test_an_outlier_of_dy_spares_the_taps_that_read_padding(scale):
    dy, x = images()
    dy[1, 7, 0, 0] = 1e12
    assert_within_own_terms(dy * np.float32(scale), x)


def test_a_tap_that_reads_only_zeros_gives_exactly_zero():
    dy, x = images()
    x[:, 4, 1:] = 0
    assert_within_own_terms(dy, x)
    assert not gradient(dy, x, "auto")[:, 4, 2].any()


def test_sums_that_cancel_are_made_directly():
    dy, x = images()
    dy[..., [0, -1], :] = dy[..., [0, -1]] = 0
    dy[..., 1:-1, 1:-1] -= dy.sum((0, 2, 3), keepdims=True) / (2 * 26 * 26)
    x += 3000
    assert np.array_equal(gradient(dy, x, "auto"), gradient(dy, x, "direct"))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [0, 1])
def test_what_is_not_finite_reaches_only_its_own_sums(value, operand):
    dy, x = arrays = images()
    arrays[operand][1, 6, 0, 27] = value
    for algorithm in (*ALGORITHMS, "direct"):
        assert_close(gradient(dy, x, algorithm), true_gradients(dy, x, WEIGHT, padding=1)[1])
    depthwise = WEIGHT[:, :1]
    expected = true_gradients(dy, x, depthwise, padding=1, groups=32)[1]
    assert_close(gradient(dy, x, "depthwise", depthwise, groups=32), expected)


@pytest.mark.parametrize(("algorithm", "groups"), [("direct", 1), ("winograd4", 1), ("depthwise", 160)])
@pytest.mark.parametrize("size", [9, 50])
def test_threads_change_no_bit(algorithm, groups, size):
    dy, x, weight = random(2, 160, size, size), random(2, 160, size, size, seed=1), random(160, 160 // groups, 3, 3)
    x[0, 0, 0, 0] = 1e9
    keywords = {"padding": 1, "groups": groups, "algorithm": algorithm}
    first, *others = (tw.conv_grad(dy, x, weight, threads=threads, **keywords) for threads in (1, 2, 5))
    assert all(np.array_equal(ours, theirs) for other in others for ours, theirs in zip(first, other))


def test_a_long_sum_keeps_its_digits():
    dy, x = (random(1, 2, 1_000_000, seed=seed) + 1 for seed in range(2))
    for algorithm, weight in (("direct", random(2, 2, 3)), ("depthwise", random(2, 1, 3))):
        groups = 3 - weight.shape[1]
        results = tw.conv_grad(dy, x, weight, only=("weight", "bias"), padding=1, groups=groups, algorithm=algorithm)
        for ours, true in zip(results[1:], true_gradients(dy, x, weight, padding=1, groups=groups)[1:]):
            assert_close(ours, true)
