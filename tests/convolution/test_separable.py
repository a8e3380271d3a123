import pytest

import tilewright as tw
from tests.convolution.cases import activate
from tests.reference import assert_close, conv, random


def check(size, channels, multiplier=1, **window):
    middle = channels * multiplier
    x, depthwise, pointwise = random(2, channels, *size), random(middle, 1, 3, 3), random(29, middle, 1, 1)
    first_bias, bias = random(middle), random(29, seed=1)
    between = activate("relu6", conv(x, depthwise, first_bias, groups=channels, **window))
    first = {"depthwise_bias": first_bias, "depthwise_activation": "relu6"}
    result = tw.separable_conv(x, depthwise, pointwise, bias, activation="leaky_relu", **first, **window)
    assert_close(result, activate("leaky_relu", conv(between, pointwise, bias)))


def test_every_tail_of_pixels_and_of_channels(target):
    for count in range(1, 18):
        check((4, count), 2 * count + 1, padding=1)


@pytest.mark.parametrize("window", [{"padding": 1}, {"stride": 2, "padding": [(0, 1), (4, 0)]}])
def test_an_image_of_many_bands(window):
    check((70, 61), 19, **window)
    check((70, 61), 5, multiplier=3, **window)
