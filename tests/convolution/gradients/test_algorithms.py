"""Each algorithm for the weights' gradient gives the definition's sums, on every target and at ragged sizes."""

from dataclasses import replace

import pytest

import tilewright as tw
from tests.convolution.cases import Case
from tests.convolution.gradients.cases import check
from tilewright.convolution.winograd import Winograd

WEIGHT = ("weight",)


def test_direct(target):
    check(Case((19, 30), (3, 2), 19, 67, batch=2, padding=((1, 2), (3, 0))), "direct", only=WEIGHT)
    check(Case((9, 8), (3, 2), 19, 67, groups=2, stride=(2, 3), dilation=(1, 2), padding=1), "direct", only=WEIGHT)


def test_direct_on_few_channels(target):
    check(
        Case((61, 150), (5, 3), 3, 64, stride=(2, 1), dilation=(1, 2), padding=((2, 1), (0, 3))), "direct", only=WEIGHT
    )


def test_depthwise(target):
    check(Case((13, 17), (3, 3), 1, 1, groups=67, batch=2, padding=1), "depthwise", only=WEIGHT)
    check(Case((9, 12), (2, 3), 2, 3, groups=67, stride=2, dilation=(2, 1), padding=2), "depthwise", only=WEIGHT)


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), (5, 2, 1), (7, 3, 1), (3, 4, 1), (3, 1, 2), (9, 2, 1), (15, 1, 1)]
)
def test_depthwise_windows_that_share_some_pixels_or_none(taps, stride, dilation):
    """The long line is cut into several runs, and the short one is narrower than the window."""
    for width in (2, 601):
        case = Case((width,), (taps,), 1, 1, groups=67, stride=stride, dilation=dilation, padding=((taps, 2),))
        check(case, "depthwise", only=WEIGHT)


def test_winograd(target):
    check(Case((41, 43), (3, 3), 19, 53, batch=2, padding=((1, 1), (2, 0))), "winograd4", only=WEIGHT)


@pytest.mark.parametrize(
    ("case", "algorithms"),
    [
        (Case((14, 14), (3, 3), 300, 290, padding=1), ["winograd4", "direct"]),
        (Case((14, 15), (3, 3), 19, 21, groups=2, dilation=(2, 3), padding=2), ["winograd4", "winograd2"]),
        (Case((5, 9, 9), (3, 3, 3), 19, 21, stride=(2, 1, 1), padding=1), ["winograd4", "direct"]),
        (Case((9, 9), (3, 3), 19, 21, data_format="NXC", weights_format="XIO"), ["winograd4", "direct"]),
        (Case((700,), (3,), 19, 21, batch=3, padding=1, dtype="float64"), ["winograd6", "direct"]),
        (Case((700,), (11,), 1, 1, groups=21, padding=12), ["depthwise"]),
        (Case((40, 40), (1, 1), 3, 64, batch=2), ["direct"]),
        (Case((7, 7), (1, 1), 600, 530, batch=2), ["direct"]),
    ],
)
def test_other_geometries(case, algorithms):
    check(case, *algorithms, only=WEIGHT)


def test_an_algorithm_that_does_not_apply_says_why():
    case = Case((9, 9), (3, 3), 8, 8)
    with pytest.raises(tw.UnsupportedError, match="weights' gradient.*needs a stride of 1"):
        check(replace(case, stride=2), "winograd", only=WEIGHT)
    with pytest.raises(tw.UnsupportedError, match="no algorithm 'fft', only direct, depthwise, winograd2"):
        check(case, "fft", only=WEIGHT)


def test_the_inputs_gradient_takes_winograd_on_one_axis_over_many_channels(monkeypatch):
    lowered, lower = [], Winograd.lower
    monkeypatch.setattr(Winograd, "lower", lambda *given: lowered.append(lower(*given)))
    check(Case((17, 17), (1, 7), 160, 192, batch=2, padding=(0, 3)), "auto", only=("x",))
    assert lowered
