"""The form of `planar` for outputs of a few pixels."""

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.cases import Case
from tests.reference import random


def test_ragged_depths_and_filters(target, take_form):
    take_form("planar", "by dot products")
    for channels, filters in ((1, 1), (16, 8), (35, 19)):
        Case((1, 1), (1, 1), channels, filters, groups=2, batch=3).check("planar", threads=2)
    Case((3, 4), (3, 3), 7, 9, padding=(0, 1), stride=2).check("planar")


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 3), (1, 1), 40, 11, data_format="NXC", activation="silu"),
        Case((30,), (4,), 5, 3, stride=9, dilation=2, padding=3, weights_format="XIO", dtype="float64"),
        Case((2, 3, 2), (2, 2, 2), 3, 10, groups=2),
    ],
    ids=str,
)
def test_any_window(take_form, case):
    take_form("planar", "by dot products")
    case.check("planar", threads=2)


def test_auto_takes_it_for_one_pixel_of_weights_that_change(plans):
    x = random(1, 512, 1, 1)
    weight = random(128, 512, 1, 1)
    assert np.array_equal(tw.conv(x, weight, threads=1), tw.conv(x, weight, threads=3))
    assert plans[-1].template.steps[-1].kernels == ["filter_dots"]
