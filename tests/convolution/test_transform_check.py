"""Winograd and FFT keep their promises on any data: outliers, zeros, large means and tiny values."""

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.cases import Case
from tests.reference import assert_close, conv, random

LAYERS = {
    "3x3": ("winograd4", Case((22, 25), (3, 3), 64, 32, padding=1)),
    "deep": ("winograd4", Case((14, 14), (3, 3), 256, 32)),
    "ragged groups": ("winograd4", Case((19, 21), (3, 3), 11, 5, groups=2, dilation=2, padding=2, batch=2)),
    "strided": ("winograd4", Case((35, 38), (3, 3), 32, 32, stride=2, padding=1)),
    "first layer": ("winograd6", Case((32, 32), (3, 3), 3, 32)),
    "5x5": ("winograd2", Case((20, 20), (5, 5), 32, 32, padding=2)),
    "volume": ("winograd2", Case((6, 12, 12), (3, 3, 3), 16, 32, padding=1)),
    "signal": ("winograd4", Case((200,), (3,), 32, 32)),
    "blur": ("fft", Case((70, 75), (15, 15), 1, 1, padding=7)),
    "depthwise": ("fft", Case((40, 40), (9, 9), 1, 1, groups=11, dilation=(1, 2))),
    "filter bank": ("fft", Case((1500,), (129,), 3, 11, stride=2, groups=2)),
    "colours": ("fft", Case((60, 70), (12, 11), 3, 2, stride=(1, 2), padding=4)),
    "echo": ("fft", Case((9000,), (600,), 1, 1, batch=2)),
    "wide": ("fft", Case((30, 30), (7, 7), 19, 13, padding=3)),
}


def outliers(x, generator):
    """A few pixels are large in all their channels, or in one."""
    places = generator.random((len(x), 1, *x.shape[2:])) < 0.01
    channels = generator.random((x.shape[1], *[1] * (x.ndim - 2))) <= generator.choice([0.1, 1])
    return np.where(places & channels, -(10 ** generator.uniform(1, 8)), x)


def zeros(x, generator):
    """Boxes of data on a black background, as in a mask."""
    kept = np.zeros(x.shape, bool)
    for _ in range(3):
        starts = [generator.integers(size) for size in x.shape[2:]]
        kept[(..., *(slice(start, start + 1 + size // 6) for start, size in zip(starts, x.shape[2:])))] = True
    return x * kept * (generator.random(x.shape) < generator.choice([0.05, 1]))


def large_mean(x, generator):
    return np.rint(10 * x) + np.rint(10 ** generator.uniform(2, 5.5))


def tiny(x, generator):
    return outliers(x, generator) * 10 ** generator.uniform(-28, -15)


def fading(x, generator):
    return x * np.logspace(0, -generator.uniform(3, 20), x.shape[-1])


def some_weights(weight, generator):
    """Plain ones, those of one sign, whole ones that sum to zero, or those whose taps differ greatly in size."""
    kind = generator.integers(4)
    if kind == 1:
        return 1 + 0.1 * weight
    if kind == 2:
        weight = np.rint(weight)
        weight.reshape(*weight.shape[:2], -1)[..., 0] -= weight.reshape(*weight.shape[:2], -1).sum(-1)
    if kind == 3:
        return weight * 10 ** generator.uniform(-4, 0, weight.shape[2:]).astype(np.float32)
    return weight


def shares_of_the_promises(algorithm, case, spoil, seed):
    """The error as a share of what is allowed: in the worst window, and in the whole layer."""
    generator = np.random.default_rng(seed)
    x, weight, _ = case.arrays()
    x, weight = spoil(x, generator).astype(np.float32), some_weights(weight, generator)
    window = {name: getattr(case, name) for name in ("stride", "padding", "dilation", "groups")}
    expected = conv(x, weight, **window)
    errors = np.abs(tw.conv(x, weight, algorithm=algorithm, **window) - expected)

    by_group = (len(x), case.groups, case.out_channels, -1)
    terms = conv(np.abs(x), np.abs(weight), **window).reshape(by_group).max(axis=2)
    window_errors = errors.reshape(by_group).max(axis=2)
    assert not window_errors[terms == 0].any()
    return (window_errors / (1e-3 * terms + 1e-300)).max(), errors.max() / (1e-4 * np.abs(expected).max() + 1e-300)


@pytest.mark.parametrize("spoil", [outliers, zeros, large_mean, tiny, fading])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_output_is_near_its_own_terms(layer, spoil):
    for seed in range(6):
        assert shares_of_the_promises(*LAYERS[layer], spoil, seed)[0] <= 1, seed


@pytest.mark.parametrize("layer", ["3x3", "ragged groups", "blur", "depthwise", "wide"])
def test_the_repair_runs_on_every_target(target, layer):
    for spoil in (outliers, zeros):
        assert shares_of_the_promises(*LAYERS[layer], spoil, 1)[0] <= 1


@pytest.mark.parametrize(("channels", "taps", "transform"), [(32, 3, "winograd"), (1, 25, "fft")])
@pytest.mark.parametrize("cancelled_by", ["weights", "bias"])
def test_a_large_mean_that_cancels_loses_no_more_than_a_direct_sum(channels, taps, transform, cancelled_by):
    for seed in range(8):
        generator = np.random.default_rng(seed)
        x = large_mean(random(1, channels, 32 + 4 * taps, 32 + 4 * taps, seed=seed), generator).astype(np.float32)
        weight = np.rint(random(channels, channels, taps, taps, seed=seed))
        bias = -x.mean() * weight.sum((1, 2, 3))
        if cancelled_by == "weights":
            weight[..., 0, 0] -= weight.sum((2, 3))
            bias = None
        layer, expected = tw.Conv(weight, bias), conv(x, weight, bias)
        assert layer.explain(random(*x.shape)).algorithm.startswith(transform)
        direct_error = np.abs(tw.conv(x, weight, bias, exact=True) - expected).max()
        assert np.abs(layer(x) - expected).max() <= max(1e-4 * np.abs(expected).max(), 4 * direct_error)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_window_of_zeros_gives_exactly_the_bias(layer):
    algorithm, case = LAYERS[layer]
    x, weight, bias = case.arrays()
    x = zeros(x, np.random.default_rng(0)).astype(np.float32)
    window = {name: getattr(case, name) for name in ("stride", "padding", "dilation", "groups")}
    is_empty = conv(np.abs(x), np.abs(weight), **window) == 0
    result = tw.conv(x, weight, bias, algorithm=algorithm, **window)
    assert is_empty.any() and np.array_equal(result[is_empty], conv(0 * x, weight, bias, **window)[is_empty])


@pytest.mark.parametrize("layer", ["3x3", "deep", "blur", "depthwise", "wide"])
def test_the_bits_of_a_repaired_layer_do_not_depend_on_the_threads(layer):
    algorithm, case = LAYERS[layer]
    x, weight, _ = case.arrays()
    x = outliers(x, np.random.default_rng(1))
    results = {tw.conv(x, weight, algorithm=algorithm, threads=n, **case.keywords()).tobytes() for n in (1, 2, 3, 7)}
    assert len(results) == 1


@pytest.mark.parametrize("value", [-1e6, 1e30, np.nan, 0])
@pytest.mark.parametrize(("channels", "taps"), [(64, 3), (1, 15)])
def test_a_bad_region_costs_only_its_own_tiles(plans, value, channels, taps):
    x, layer = random(1, channels, 200, 200), tw.Conv(random(channels, channels, taps, taps))
    clean = layer(x)
    x[..., 3:20, 3:20] = value
    result = layer(x)
    assert not plans[-1].sums_directly
    assert_close(result[..., 20:, 20:], clean[..., 20:, 20:], 1e-3)
    assert np.array_equal(result[..., 150:, 150:], clean[..., 150:, 150:])


def test_a_layer_of_zero_weights_is_not_repeated(plans):
    x = random(1, 64, 20, 20)
    assert not tw.conv(x, np.zeros((64, 64, 3, 3), np.float32), algorithm="winograd4").any()
    assert not plans[-1].sums_directly


@pytest.mark.parametrize("bright", [np.s_[..., 1::2], np.s_[..., 1::4], np.s_[..., 21]])
@pytest.mark.parametrize("has_infinity", [False, True])
def test_a_pattern_that_the_filters_cancel_is_found_wherever_it_lies(bright, has_infinity):
    x = np.rint(3 * random(2, 32, 50, 50))
    x[bright] += 30000
    if has_infinity:
        x[1, 0, 8, 8] = np.inf
    column = np.rint(2 * random(32, 32, 1, 3))
    weight = np.concatenate([column, 0 * column, -column], axis=2)
    assert_close(tw.Conv(weight)(x)[0], conv(x[:1], weight)[0], 1e-4)


@pytest.mark.parametrize("layer", ["3x3", "wide", "depthwise", "colours"])
def test_a_weight_that_is_not_finite_reaches_the_windows_of_zeros(layer):
    algorithm, case = LAYERS[layer]
    x, weight, _ = case.arrays()
    x = zeros(x, np.random.default_rng(0)).astype(np.float32)
    weight[1, 0, 1, 1] = np.nan
    assert np.isnan(tw.conv(x, weight, algorithm=algorithm, **case.keywords())[:, 1]).all()


def test_an_input_of_zeros_is_not_repeated(plans):
    layer = tw.Conv(random(64, 64, 3, 3), algorithm="winograd4")
    layer(random(1, 64, 20, 20))
    assert not layer(np.zeros((1, 64, 20, 20), np.float32)).any()
    assert not plans[-1].sums_directly
