"""The int16 products of precision="fast": their error, their range, and that no sum overflows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests import reference
from tests.models import load, node
from tests.reference import assert_close, random
from tilewright.convolution import band_choice, selector

PROMISE = 2e-3


@pytest.fixture(autouse=True)
def rounding_always_wins(monkeypatch):
    """Every CPU then takes int16 wherever it applies, even one that gains nothing by it."""
    monkeypatch.setattr(selector, "WORTH_ROUNDING", 1e-3)
    selector.select.cache_clear()
    yield
    selector.select.cache_clear()


def fast(x, weight, algorithm="auto", **window):
    """The result, and the types that its products had."""
    layer = tw.Conv(weight, algorithm=algorithm, precision="fast", **window)
    _, steps = layer._stack.executable(x).traced([x], {})
    return layer(x), {step.precision for step in steps if step.precision}


def check(x, weight, algorithm="auto", expected_type="int16", **window):
    result, types = fast(x, weight, algorithm, **window)
    assert types == {expected_type}
    assert_close(result, reference.conv(x, weight, None, **window), PROMISE)


@pytest.mark.parametrize("algorithm", ["pointwise", "im2col", "winograd4"])
def test_ragged_channels_keep_the_promise(target, algorithm):
    taps, padding = (1, 0) if algorithm == "pointwise" else (3, 1)
    for channels in (2, 38, 130) if algorithm == "winograd4" else (1, 19, 131):
        check(random(2, channels, 17, 18), random(29, channels, taps, taps), algorithm, padding=padding)


@pytest.mark.parametrize(
    ("algorithm", "channels", "taps", "window"),
    [
        ("pointwise", 16384, 1, {}),
        ("winograd4", 512, 3, {"padding": 1}),
        ("winograd2", 1820, 3, {"padding": 1}),
        ("winograd4", 366, 3, {"stride": 2}),
        ("winograd4", 1470, 2, {}),
        ("winograd2", 64, 5, {"dilation": 2, "padding": 3}),
    ],
)
def test_the_deepest_sums_that_are_rounded_keep_the_promise(algorithm, channels, taps, window):
    check(random(1, channels, 17, 18), random(29, channels, taps, taps), algorithm, **window)


def test_any_count_of_rows_is_scaled_each_by_itself(target):
    weights = random(21, 29)
    x = random(200, 21) * np.logspace(-8, 8, 200, dtype=np.float32)[:, None]
    x[[2, 17, 150]] = 0
    model = load([node("MatMul", "x w")], {"x": x}, {"w": weights}, precision="fast")
    whole = model(x)
    assert "int16" in {step.precision for step in model._runner.traced([x], {})[1]}
    for result, expected in zip(whole, x.astype(np.float64) @ weights):
        assert_close(result, expected, PROMISE)
    for count in (2, 3, 4, 5, 17, 161, 163):
        np.testing.assert_array_equal(model(x[:count]), whole[:count])


def test_a_layer_too_deep_for_the_promise_stays_in_float32():
    check(random(1, 600, 17, 18), random(29, 600, 3, 3), "winograd4", "float32")
    check(random(1, 16400, 3, 3), random(29, 16400, 1, 1), "pointwise", "float32")


@pytest.mark.parametrize("undone", [False, True], ids=["in the weights", "undone by the input"])
@pytest.mark.parametrize(("algorithm", "taps"), [("pointwise", 1), ("winograd4", 3)])
def test_channels_of_very_different_scales_keep_their_digits(algorithm, taps, undone):
    scales = np.logspace(-3, 3, 130, dtype=np.float32)[:, None, None]
    x = random(2, 130, 17, 18) / (scales if undone else 1)
    weight = random(29, 130, taps, taps) * scales * np.logspace(-2, 2, 29, dtype=np.float32)[:, None, None, None]
    result, expected = fast(x, weight, algorithm)[0], reference.conv(x, weight, None)
    for channel in range(29):
        assert_close(result[:, channel], expected[:, channel], PROMISE)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    depth=st.sampled_from([1, 2, 3, 64, 1001, 16384]),
    live=st.integers(1, 16384),
    sizes=st.sampled_from(["equal", "random", "heavy-tailed"]),
    scale=st.floats(-9, 9),
    seed=st.integers(0, 1000),
)
def test_no_sum_overflows_even_if_the_pixel_is_parallel_to_a_filter(depth, live, sizes, scale, seed):
    rng = np.random.default_rng(seed)
    draws = {"equal": rng.choice([-1.0, 1.0], depth), "random": rng.normal(size=depth)}
    direction = draws.get(sizes, rng.standard_cauchy(depth))
    direction[live:] = 0
    # With variable weights nothing is balanced, so the operands themselves are parallel.
    pixels = np.float32(np.outer([1, -1, 0.37] * 20, direction) * 10**scale)
    filters = np.float32(np.outer(direction, [1, -1, 5.3]))
    model = load([node("MatMul", "a b")], {"a": pixels, "b": filters}, precision="fast")
    assert {step.precision for step in model._runner.traced([pixels, filters], {})[1]} >= {"int16"}
    # An overflow would be off by twice the largest result.
    assert_close(model(pixels, filters), pixels.astype(np.float64) @ filters, 1e-2)


def test_rows_and_filters_of_zeros_give_exact_zeros():
    x, weight = random(2, 19, 17, 18), random(29, 19, 1, 1)
    x[0, :, 3], weight[4], weight[:, 7] = 0, 0, 0
    check(x, weight, "pointwise")
    result = fast(x, weight, "pointwise")[0]
    assert not result[0, :, 3].any() and not result[:, 4].any()


@pytest.mark.parametrize(("pixels", "weights"), [(1e36, 1e-6), (1e-30, 1e3), (1e-30, 1e30), (1e30, 1e-30), (1e-17, 1)])
def test_values_near_the_limits_of_float32_are_computed_in_float32(pixels, weights):
    x, weight = random(2, 19, 17, 18) * np.float32(pixels), random(29, 19, 1, 1) * np.float32(weights)
    check(x, weight, "pointwise", "float32")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("taps", [1, 3])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(bad, taps):
    x = np.ones((1, 38, 17, 18), np.float32)
    x[0, 5, 8, 8] = bad
    result, _ = fast(x, np.ones((29, 38, taps, taps), np.float32))
    is_reached = ~np.isfinite(result)
    assert is_reached.sum() == 29 * taps**2
    np.testing.assert_array_equal(result[is_reached], bad)
    assert_close(result[~is_reached], np.full((~is_reached).sum(), 38.0 * taps**2), PROMISE)


@pytest.mark.parametrize("bad", [np.nan, 1e-30, 1e30])
def test_a_variable_operand_out_of_range_is_multiplied_in_float32(bad):
    a, b = random(3, 60, 19), random(3, 19, 29) * np.float32(bad)
    model = load([node("MatMul", "a b")], {"a": a, "b": b}, precision="fast")
    assert_close(model(a, b), a.astype(np.float64) @ b)


@pytest.mark.parametrize("form", ["pp", "dp", "pdp"])
def test_a_band_rounds_only_its_pointwise_layers(form, monkeypatch):
    # Not so much that even a depthwise layer would be gathered and rounded.
    monkeypatch.setattr(selector, "WORTH_ROUNDING", 0.25)
    monkeypatch.setattr(band_choice, "saved_cycles", len)
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    x, nodes, weights = random(2, 19, 9, 31), [], {}
    expected = x
    for number, letter in enumerate(form):
        groups, taps = (19, 3) if letter == "d" else (1, 1)
        weights[f"w{number}"] = weight = random(19, 19 // groups, taps, taps, seed=number)
        inputs = f"t{number - 1} w{number}" if number else "x w0"
        # With nothing between them, two pointwise layers would be merged into one.
        nodes.append(node("Conv", inputs, f"c{number}", group=groups, pads=[taps // 2] * 4))
        nodes.append(node("Relu", f"c{number}", f"t{number}"))
        expected = np.maximum(reference.conv(expected, weight, None, groups=groups, padding=taps // 2), 0)
    model = load(nodes, {"x": x}, weights, f"t{len(form) - 1}", precision="fast")
    (band,) = [step for step in model._runner.traced([x], {})[1] if step.algorithm != "reorder"]
    assert (band.algorithm, "int16" in band.precision, "float32" in band.precision) == ("bands", True, "d" in form)
    assert_close(model(x), expected, PROMISE)
