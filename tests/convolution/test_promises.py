"""What the design promises about accuracy, NaN, `exact`, bits and memory, whatever the algorithm."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.cases import FOR_3X3, GENERAL, WINOGRAD, Case
from tests.reference import assert_close, conv, random
from tilewright.routines.formats.plain import plain
from tilewright.routines.tiling import choose_tiling

WIDE = Case((24, 24), (3, 3), 64, 64, padding=1, has_bias=False)
DEPTHWISE = replace(WIDE, groups=64, channels=1, out_channels=1)
POINTWISE = replace(WIDE, taps=(1, 1), padding=0)
EACH = {"auto": WIDE, **dict.fromkeys(FOR_3X3, WIDE), "depthwise": DEPTHWISE, "pointwise": POINTWISE}


def algorithms_of(plan):
    return {step.algorithm for step in plan.template.steps if step.flops}


@pytest.mark.parametrize("algorithm", EACH)
def test_the_algorithm_that_is_asked_for_runs(plans, algorithm):
    EACH[algorithm].run(algorithm=algorithm)
    # The tests below rely on `auto` taking Winograd here.
    assert algorithms_of(plans[-1]) in ([{algorithm}] if algorithm != "auto" else [{name} for name in WINOGRAD])


@pytest.mark.parametrize("algorithm", ["auto", *FOR_3X3])
def test_long_sums_keep_the_accuracy(algorithm):
    replace(WIDE, size=(12, 12), channels=2048).check(algorithm)


@pytest.mark.parametrize("taps", [(5, 5), (7, 7)])
def test_auto_avoids_transforms_that_lose_too_much(taps):
    replace(WIDE, size=(16, 16), taps=taps, channels=2048, out_channels=16).check("auto")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("place", "count"), [((11, 13), 9), ((0, 0), 4), ((23, 8), 6)])
def test_one_bad_number_reaches_only_the_windows_that_hold_it(value, place, count):
    x, weight = np.ones((1, 64, 24, 24), np.float32), np.ones((64, 64, 3, 3), np.float32)
    x[(0, 37, *place)] = value
    expected = conv(x, weight, padding=1)
    for algorithm in ("auto", *GENERAL):
        result = tw.conv(x, weight, padding=1, algorithm=algorithm)
        assert (~np.isfinite(result)).sum(axis=(2, 3)).tolist() == [[count] * 64]
        assert_close(result, expected)


@pytest.mark.parametrize("activation", ["relu6", "tanh"])
def test_an_activation_does_not_hide_infinity_from_the_check(activation):
    x, weight, _ = WIDE.arrays()
    clean = tw.conv(x, weight, padding=1, activation=activation)
    x[0, 5, 9, 9] = np.inf
    result = tw.conv(x, weight, padding=1, activation=activation)
    exact = tw.conv(x, weight, padding=1, activation=activation, exact=True)
    # The patches that hold the infinity are redone by direct sums. The others keep their transform.
    np.testing.assert_array_equal(result[..., 8:11, 8:11], exact[..., 8:11, 8:11])
    np.testing.assert_array_equal(result[..., 12:, :], clean[..., 12:, :])
    assert np.isfinite(result).all()


def test_a_transform_that_overflows_is_redone():
    x, weight, _ = WIDE.arrays()
    x, weight = np.sign(x) * np.float32(3e38), weight * np.float32(1e-4)
    assert_close(tw.conv(x, weight, padding=1), conv(x, weight, padding=1))


@pytest.mark.parametrize("algorithm", [*GENERAL, "depthwise", "winograd4"])
def test_nan_stays_in_its_image_and_its_group(algorithm):
    case = Case((9, 9), (3, 3), 3, 2, groups=5, batch=3, padding=1)
    x, weight, bias = case.arrays()
    x[1, 6:9] = np.nan
    assert_close(
        tw.conv(x, weight, bias, algorithm=algorithm, **case.keywords()), conv(x, weight, bias, padding=1, groups=5)
    )


def test_a_call_with_nan_leaves_later_calls_unchanged():
    x, weight, _ = WIDE.arrays()
    layer = tw.Conv(weight, padding=1)
    before = layer(x)
    assert np.isnan(layer(np.full_like(x, np.nan))).all()
    np.testing.assert_array_equal(layer(x), before)


def test_exact_keeps_small_values_next_to_a_huge_one():
    x, weight, _ = WIDE.arrays()
    x[0, 0, 0, 0] = 1e30
    assert_close(tw.conv(x, weight, padding=1, exact=True)[..., 2:, :], conv(x, weight, padding=1)[..., 2:, :])


@pytest.mark.parametrize("algorithm", ["winograd", *WINOGRAD])
def test_exact_refuses_a_transform(algorithm):
    with pytest.raises(tw.UnsupportedError, match="exact=True"):
        WIDE.run(algorithm=algorithm, exact=True)


@pytest.mark.parametrize(("pixel", "tap"), [(1, 2.0**-133), (2.0**-67, 2.0**-66)])
def test_subnormals_which_are_slow_are_flushed_unless_exact(pixel, tap):
    x, weight = np.full((1, 64, 6, 6), pixel, np.float32), np.full((64, 64, 3, 3), tap, np.float32)
    assert not tw.conv(x, weight, algorithm="direct").any()
    assert (tw.conv(x, weight, exact=True) == 64 * 9 * 2.0**-133).all()


@pytest.mark.parametrize("algorithm", EACH)
def test_the_bits_do_not_depend_on_the_threads(algorithm):
    for size in ((37, 41), (7, 7)):
        first, *others = (replace(EACH[algorithm], size=size).run(algorithm=algorithm, threads=n) for n in (1, 2, 3, 7))
        assert all(other.tobytes() == first.tobytes() for other in others)


def test_the_bits_of_separable_and_transposed_do_not_depend_on_the_threads():
    x, weight, depthwise, pointwise = (
        random(2, 64, 37, 41),
        WIDE.arrays()[1],
        DEPTHWISE.arrays()[1],
        POINTWISE.arrays()[1],
    )
    assert len({tw.separable_conv(x, depthwise, pointwise, threads=n).tobytes() for n in (1, 2, 3, 7)}) == 1
    assert len({tw.conv_transpose(x, weight, stride=2, threads=n).tobytes() for n in (1, 2, 3, 7)}) == 1


def test_the_bits_do_not_depend_on_earlier_calls():
    x, weight, _ = WIDE.arrays()
    layer = tw.Conv(weight, padding=1)
    for size in (1, 3, 56):
        layer(random(1, 64, size, size))
    np.testing.assert_array_equal(layer(x), tw.conv(x, weight, padding=1))


@pytest.mark.parametrize("algorithm", EACH)
def test_memory_does_not_grow_with_the_batch_or_the_height(plans, algorithm):
    case, needs = replace(EACH[algorithm], data_format="NXC"), []
    layer = tw.Conv(case.arrays()[1], algorithm=algorithm, threads=1, **case.keywords())
    for batch, height in ((1, 256), (5, 256), (1, 1500)):
        layer(np.zeros((batch, height, 64, 64), np.float32))
        needs.append(plans[-1].scratch_bytes + plans[-1].arena_bytes)
    # Blocks are evened out, so their size moves by a tile.
    assert max(needs) <= min(1.25 * needs[0], 2 << 20)


@pytest.mark.parametrize("algorithm", ["auto", "im2col"])
def test_a_volume_needs_no_patch_matrix(plans, algorithm):
    layer = tw.Conv(np.ones((32, 32, 3, 3, 3), np.float32), padding=1, data_format="NXC", algorithm=algorithm)
    result = layer(np.ones((1, 64, 64, 64, 32), np.float32))
    assert_close(result[0, 1:-1, 1:-1, -2], np.full((62, 62, 32), 32 * 27))
    assert plans[-1].scratch_bytes + plans[-1].arena_bytes < 4 << 20


def test_separable_conv_never_holds_the_whole_intermediate(plans):
    depthwise, pointwise = DEPTHWISE.arrays()[1], POINTWISE.arrays()[1]
    for batch, height in ((1, 64), (3, 64), (1, 1000)):
        x = np.zeros((batch, height, 64, 64), np.float32)
        tw.separable_conv(x, depthwise, pointwise, padding=1, data_format="NXC", threads=1)
        assert plans[-1].scratch_bytes + plans[-1].arena_bytes < 64 * 64 * 64 * 4 / 4


@pytest.mark.parametrize("algorithm", ["direct", "im2col"])
def test_a_sum_of_millions_of_terms_keeps_its_accuracy(algorithm):
    x, weight = random(1, 4096, 1007), random(8, 4096, 1000)
    expected = np.stack([np.tensordot(weight.astype(float), x[0, :, at : at + 1000], 2) for at in range(8)], -1)
    assert_close(tw.conv(x, weight, algorithm=algorithm)[0], expected)


def test_a_forced_winograd_that_would_lose_accuracy_is_refused():
    with pytest.raises(tw.UnsupportedError, match="rounding error over 1024 channels"):
        tw.conv(random(1, 1024, 8, 8), random(1, 1024, 5, 5), algorithm="winograd4")


@pytest.mark.parametrize("taps", [1, 3])
def test_channels_of_very_different_scales_keep_their_accuracy(taps):
    """Trained networks have such channels. A method that adds them together, as Strassen's does, loses digits."""
    generator = np.random.default_rng(0)
    inputs, outputs = 10 ** generator.uniform(-2, 2, (2, 384, 1, 1))
    x = (generator.standard_normal((1, 384, 32, 32)) * inputs).astype(np.float32)
    weight = (generator.standard_normal((384, 384, taps, taps)) / inputs * outputs[:, None]).astype(np.float32)
    expected = conv(x, weight) / outputs
    assert np.abs(tw.conv(x, weight) / outputs - expected).max() <= 2e-5 * np.abs(expected).max()


def test_one_layer_serves_small_and_large_maps_in_turn(target):
    weight = random(64, 24, 3, 3)
    layer, maps = tw.Conv(weight, padding=1, algorithm="winograd4"), [random(1, 24, size, size) for size in (16, 40)]
    results = [layer(x) for x in maps]
    for x, result in zip(maps, results):
        assert_close(result, conv(x, weight, padding=1))
        assert np.array_equal(layer(x), result)


def test_a_matrix_is_packed_in_one_width_for_any_number_of_rows(target):
    widths = {choose_tiling(target, plain(np.dtype(np.float32)), rows, 512).width for rows in range(1, 100)}
    assert len(widths) == 1


@pytest.mark.parametrize("size", [(4000, 1), (500, 5), (40, 40)])
def test_a_depthwise_layer_gets_an_algorithm_near_the_lowest_estimate(size):
    report = tw.Conv(random(64, 1, 9, 1), groups=64).explain(random(1, 64, *size))
    estimates = {each.name: each.estimated_seconds for each in report.candidates if each.applies}
    assert estimates[report.algorithm] <= 1.3 * min(estimates.values())


def test_a_deep_pointwise_layer_gives_the_same_bits_for_any_strides():
    layer, x = tw.Conv(random(32, 2048, 1, 1), data_format="NXC"), random(1, 6, 8, 2048)[:, :, :6]
    np.testing.assert_array_equal(layer(x), layer(x.copy()))
