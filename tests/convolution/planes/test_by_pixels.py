"""The forms of `direct` and `fft` for few channels, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.cases import Case, conv_transpose
from tests.models import check, node
from tests.reference import assert_close, conv, random

WINDOWS = {
    "volume": Case((9, 20, 33), (3, 3, 4), 2, 3, groups=2, padding=[(4, 1), (0, 2), (19, 21)], dilation=(1, 2, 3)),
    "strided": Case((50, 90), (7, 7), 3, 5, stride=(3, 2), padding=3, activation="silu", data_format="NXC"),
    "long stride": Case((2000,), (64,), 1, 1, stride=10, padding=[(30, 7)], batch=2),
    "stride past the kernel": Case((40, 30), (4, 4), 1, 1, stride=(5, 6), weights_format="XIO"),
    "signal as a column": Case((700, 1), (33, 1), 1, 1, padding=(16, 0)),
    "windows in the padding": Case((3, 2), (4, 4), 1, 1, padding=[(40, 1), (1, 70)]),
    "float64": Case((40, 50), (6, 5), 2, 2, padding=2, dtype="float64"),
}


@pytest.fixture(params=["direct", "fft"])
def algorithm(request, take_form):
    take_form(request.param, "by pixels")
    return request.param


def test_ragged_sizes(target, algorithm):
    for width in (1, 3, 16, 17, 35, 129, 1100):
        Case((11, width), (3, 7), 1, 1, padding=3, batch=2).check(algorithm, threads=3)
    Case((37, 21), (5, 4), 3, 7, groups=2, padding=1).check(algorithm, threads=2)


@pytest.mark.parametrize("window", WINDOWS)
def test_any_window(algorithm, window):
    WINDOWS[window].check(algorithm, threads=2)


def test_each_phase_of_a_transposed_convolution(algorithm):
    x = random(2, 4, 15, 21)
    weight = random(4, 2, 8, 13)
    options = {"stride": (2, 3), "dilation": (1, 1), "groups": 2, "padding": [(1, 2), (3, 0)], "output_padding": (1, 0)}
    result = tw.conv_transpose(x, weight, random(4), activation="relu", algorithm=algorithm, **options)
    assert_close(result, np.maximum(conv_transpose(x, weight, **options) + random(4)[:, None, None], 0))


def test_one_lowering_serves_a_class_with_the_same_bits_on_any_threads(algorithm, plans):
    weight = random(1, 1, 9, 9)
    layers = [tw.Conv(weight, algorithm=algorithm, threads=threads) for threads in (1, 3)]
    for size in ((129, 256), (176, 177), (150, 201)):
        x = random(2, 1, *size)
        first, second = (layer(x) for layer in layers)
        assert_close(first, conv(x, weight))
        assert np.array_equal(first, second)
    assert len({id(plan.template) for plan in plans}) == 2


def test_direct_keeps_its_bits(take_form):
    case = Case((19, 41), (3, 5), 3, 2, stride=2, padding=1, data_format="NXC")
    layer = tw.Conv(case.arrays()[1], algorithm="direct")
    assert layer.explain(random(1, 3, 19, 41)).form.startswith("direct (")
    results = [case.run(algorithm="direct"), replace(case, data_format="NCX").run(algorithm="direct")]
    take_form("direct", "")
    assert all(np.array_equal(result, case.run(algorithm="direct")) for result in results)


def test_a_very_long_sum_is_made_in_parts(take_form):
    take_form("direct", "by pixels")
    x = np.full((1, 1, 300_020), 0.1, np.float32)
    result = tw.conv(x, np.ones((1, 1, 300_000), np.float32), algorithm="direct")
    assert np.abs(result / 30_000 - 1).max() < 5e-4  # One unbroken sum is off by 3e-3.


@pytest.mark.parametrize(("taps", "form"), [(3, "direct (by pixels)"), (31, "fft (by pixels)")])
def test_auto_takes_them_for_one_channel_and_keeps_nan_in_its_window(taps, form):
    x = random(1, 1, 300, 300)
    layer = tw.Conv(random(1, 1, taps, taps))
    assert layer.explain(x).form == form
    x[0, 0, 100, 100] = np.nan
    assert np.isnan(layer(x)).sum() == taps * taps


def test_auto_takes_the_fft_for_a_bank_of_long_filters():
    x = random(1, 1, 9000)
    x[..., 5000:] = 0
    weight = random(20, 1, 200)
    layer = tw.Conv(weight)
    assert layer.explain(x).form == "fft (by pixels)"
    assert_close(layer(x), conv(x, weight))
    assert not layer(x)[..., 5000:].any()


@pytest.mark.parametrize("taps", [3, 21])
def test_a_model_keeps_its_residual(taps):
    nodes = [node("Relu", "x", "r"), node("Conv", "r w", "c", pads=[taps // 2] * 4), node("Add", "c r")]
    check(nodes, {"x": random(2, 2, 60, 70)}, {"w": random(2, 2, taps, taps)})
