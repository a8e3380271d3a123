"""Groups that are about one vector wide, in strips."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.cases import Case
from tests.models import check_each, node
from tests.reference import assert_close, random
from tilewright.convolution import selector
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.strips import Strips
from tilewright.jit import FLOAT32
from tilewright.jit.target import AVX512


@pytest.fixture
def strips_win(monkeypatch):
    """Makes the form win wherever it applies, and lists the problems that it has lowered."""
    lowered, lower = [], Strips.lower
    monkeypatch.setattr(Strips, "_line_cycles", lambda *_: 1e-3)
    monkeypatch.setattr(Strips, "lower", lambda self, *rest: (lowered.append(self.problem), lower(self, *rest)))
    selector.select.cache_clear()
    yield lowered
    selector.select.cache_clear()


def one_vector_wide(target, **changes):
    lanes = target.lanes(FLOAT32)
    case = Case((5, 15), (3, 3), lanes, lanes, groups=5, batch=2, padding=1, data_format="NXC")
    return replace(case, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"size": (9, 27), "stride": 2, "channels": 5},
        {"size": (11, 290), "taps": (2, 5), "stride": (4, 1), "dilation": (3, 2), "padding": ((7, 0), (11, 3))},
    ],
    ids=["plain", "strided", "wide"],
)
def test_any_window(target, strips_win, changes):
    one_vector_wide(target, **changes).check("depthwise", threads=3)
    assert strips_win


def test_two_groups_in_one_vector_keep_their_nan_apart(target, strips_win):
    lanes = target.lanes(FLOAT32)
    case = one_vector_wide(target, out_channels=lanes * 3 // 2 if target.registers == 32 else lanes // 2)
    x, weight, bias = case.arrays()
    x[0, lanes, 2, 7] = np.nan
    result = tw.conv(x, weight, bias, padding=1, groups=5, algorithm="depthwise")
    is_reached = np.zeros(result.shape, bool)
    is_reached[0, case.out_channels : 2 * case.out_channels, 1:4, 6:9] = True
    assert strips_win and np.array_equal(np.isnan(result), is_reached)
    assert_close(result[~is_reached], case.sums()[~is_reached])


@pytest.fixture
def int16_wins(monkeypatch, strips_win, target):
    if target.registers < 32:
        pytest.skip("a sum for each tap needs 32 registers")
    monkeypatch.setattr(Strips, "cycles", lambda self: 1e9 if self.problem.number_format.is_plain else 0)
    yield
    assert {problem.number_format.name for problem in strips_win} == {"int16"}


def in_int16(case, x, weight, bias, threads=3):
    keywords = {"stride": case.stride, "dilation": case.dilation, "padding": case.padding, "groups": case.groups}
    return tw.Conv(weight, bias, **keywords, algorithm="depthwise", precision="fast", threads=threads)(x)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"size": (9, 27), "stride": 2, "channels": 6},
        {"size": (4, 3), "channels": 24, "out_channels": 10},
        {"size": (11, 290), "taps": (4, 2), "stride": (4, 1), "dilation": (3, 2), "padding": ((7, 0), (11, 3))},
    ],
    ids=["plain", "strided", "shared vectors", "wide"],
)
def test_any_window_in_int16(target, int16_wins, changes):
    case = one_vector_wide(target, **changes)
    result = in_int16(case, *case.arrays())
    assert np.abs(result - case.sums()).max() < 2e-4 * np.abs(case.sums()).max()
    assert np.array_equal(result, in_int16(case, *case.arrays(), threads=1))


def test_a_large_input_costs_other_pixels_and_groups_no_digits_in_int16(target, int16_wins):
    case = one_vector_wide(target)
    x, weight, bias = case.arrays()
    x[0, case.channels, 2, 7] = 1e9
    is_reached = np.zeros(case.sums().shape, bool)
    is_reached[0, case.out_channels : 2 * case.out_channels, 1:4, 6:9] = True
    errors = np.abs(in_int16(case, x, weight, bias) - case.sums())
    assert errors[~is_reached].max() < 2e-4 * np.abs(case.sums()).max()


def test_open_sizes(strips_win):
    weights = {"w": random(24, 8, 3, 3)}
    cases = [{"x": random(1, 24, *size)} for size in [(20, 23), (19, 21), (3, 140), (3, 150)]]
    check_each([node("Conv", "x w", group=3, pads=[1] * 4, strides=[2, 1])], cases, weights)
    assert strips_win


@pytest.mark.parametrize("stride", [1, 2])
def test_auto_takes_it_for_groups_of_one_vector_on_a_small_map(stride):
    window = slide((7 * stride,) * 2, (3, 3), (stride, stride), None, (1, 1), (1, 1))
    assert isinstance(selector.select(Problem(FLOAT32, 1, 20, 16, 16, window), AVX512).algorithm, Strips)
