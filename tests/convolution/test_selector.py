"""Choices that were timed, and that the estimates must keep."""

from dataclasses import replace

import pytest

from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.selector import select
from tilewright.jit import FLOAT32
from tilewright.jit.target import AVX512


@pytest.mark.parametrize(("channels", "out_channels", "expected"), [(48, 24, "direct"), (64, 128, "winograd4")])
def test_on_maps_from_main_memory_winograd_has_to_save_more_than_it_waits(channels, out_channels, expected):
    window = slide((368, 544), (3, 3), (2, 2), None, (1, 1), (1, 1))
    assert select(Problem(FLOAT32, 1, 1, channels, out_channels, window), AVX512).name == expected


def test_changing_weights_do_not_follow_constant_ones_to_a_transform_that_is_mostly_packing():
    problem = Problem(FLOAT32, 4, 1, 64, 48, slide((56, 56), (5, 5), None, None, (2, 2), (2, 2)))
    assert select(problem, AVX512).name == "fft"
    assert select(replace(problem, has_constant_weights=False), AVX512).name == "winograd2"
