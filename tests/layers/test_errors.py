"""A bad argument raises `InvalidArgumentError`, which names it, its value and the rule."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.reference import random

X, WEIGHT = random(1, 4, 6, 6), random(4, 4, 3, 3)
DEPTHWISE, POINTWISE = random(4, 1, 3, 3), random(5, 4, 1, 1)
FUNCTIONS = {
    "conv": lambda x=X, weight=WEIGHT, **options: tw.conv(x, weight, **options),
    "Conv": lambda x=X, weight=WEIGHT, **options: tw.Conv(weight, **options)(x),
    "conv_transpose": lambda x=X, weight=WEIGHT, **options: tw.conv_transpose(x, weight, **options),
    "separable_conv": lambda x=X, depthwise=DEPTHWISE, pointwise=POINTWISE, **options: tw.separable_conv(
        x, depthwise, pointwise, **options
    ),
}


def refuses(function, arguments, message):
    with pytest.raises(tw.InvalidArgumentError, match=re.escape(message)):
        FUNCTIONS[function](**arguments)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stride": 0}, "stride is 0, but must be at least 1"),
        ({"stride": 1.5}, "stride is 1.5, but must be an integer"),
        ({"stride": True}, "stride is True, but must be an integer"),
        ({"stride": (1, 2, 3)}, "stride is (1, 2, 3), but the input has 2 spatial axes"),
        ({"stride": 2**70}, "each must be from 1 to 2147483648"),
        ({"dilation": (1, -1)}, "dilation is (1, -1), but must be at least 1"),
        ({"padding": -1}, "padding is -1, but must be at least 0"),
        ({"padding": None}, "padding is None"),
        ({"padding": b"ab"}, "padding is b'ab'"),
        ({"padding": "causal"}, "padding is 'causal', but must be one of same, same_lower, valid, full"),
        ({"padding": [1, 1, 1, 1]}, "a (begin, end) pair for each of 2 spatial axes"),
        ({"padding": [(1, 2, 3), 1]}, "a (begin, end) pair for each of 2 spatial axes"),
        ({"activation": "elu"}, "activation is 'elu', but must be one of relu, relu6"),
        ({"activation": ["relu"]}, "activation is ['relu']"),
        ({"data_format": "NCHW"}, "data_format is 'NCHW', but must be one of NXC, NCX"),
        ({"weights_format": "OIHW"}, "weights_format is 'OIHW', but must be one of"),
        ({"threads": 0}, "threads is 0, but must be a positive integer"),
        ({"x": None}, "x is a NoneType, but must be an array of real numbers"),
        ({"x": X.astype(np.complex64)}, "x is an array of complex64"),
        ({"x": X.astype(np.int32)}, "x has dtype int32, but must be float32, float64, float16 or bfloat16"),
        ({"x": X.astype(np.float16)}, "x has dtype float16, but the weight has float32"),
        ({"x": X[0]}, "(4, 6, 6)"),
        ({"x": X[:, :3]}, "has 3 channels, but"),
        ({"bias": random(7)}, "the bias has shape (7,), but there are"),
        ({"bias": np.zeros(4)}, "bias has dtype float64, but the weight has float32"),
    ],
)
def test_what_every_function_refuses(function, arguments, message):
    refuses(function, arguments, message)


@pytest.mark.parametrize("function", ["conv", "Conv", "conv_transpose"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": 0}, "groups is 0, but must divide the 4"),
        ({"groups": 3}, "groups is 3, but must divide the 4"),
        ({"groups": 2.0}, "groups is 2.0, but must be an integer"),
        ({"algorithm": "fastest"}, "algorithm is 'fastest', but must be one of auto, direct"),
        ({"weight": WEIGHT[0, 0]}, "weight has shape (3, 3), but needs 2 channel axes and 1 to 3 spatial ones"),
        ({"weight": WEIGHT[:, :, :0]}, "the kernel's size is (0, 3)"),
    ],
)
def test_bad_weights_groups_and_algorithms(function, arguments, message):
    refuses(function, arguments, message)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("conv", {"groups": 2}, "the input has 4 channels, but weights (4, 4, 3, 3) with groups=2 need 8"),
        ("conv", {"dilation": 3}, "the kernel spans (7, 7), which does not fit the padded input of size (6, 6)"),
        ("conv_transpose", {"padding": 4}, "leaves nothing of an output of size (8, 8)"),
        ("conv_transpose", {"output_padding": -1}, "output_padding is -1, but must be at least 0"),
        ("separable_conv", {"depthwise": WEIGHT}, "1 input channel in a group"),
        ("separable_conv", {"depthwise": random(6, 1, 3, 3)}, "x has 4 channels, but depthwise (6, 1, 3, 3) needs"),
        ("separable_conv", {"pointwise": WEIGHT}, "pointwise has shape (4, 4, 3, 3), but its kernel must be (1, 1)"),
        ("separable_conv", {"pointwise": POINTWISE[:, :3]}, "gives 4 channels, but pointwise (5, 3, 1, 1) needs 3"),
        ("separable_conv", {"depthwise_activation": "elu"}, "depthwise_activation is 'elu'"),
        ("separable_conv", {"depthwise_bias": random(5)}, "'depthwise': the bias has shape (5,)"),
    ],
)
def test_what_one_function_refuses(function, arguments, message):
    refuses(function, arguments, message)


def test_a_result_larger_than_any_memory_is_an_error_of_ours():
    with pytest.raises(tw.Error, match="larger than any memory"):
        tw.conv(X, WEIGHT, padding=2**30)


@pytest.mark.parametrize(("options", "message"), [({"bias": random(3)}, "bias has shape"), ({"groups": 3}, "groups")])
def test_a_layer_checks_its_weights_when_it_is_made(options, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        tw.Conv(WEIGHT, **options)


@pytest.mark.parametrize("stride", [True, 1.0, (1, 1.0), [True, 1]], ids=str)
def test_a_keyword_that_only_equals_a_good_one_is_refused(stride):
    x = np.ones((1, 1, 3, 3), np.float32)
    for good in (1, (1, 1), [1, 1]):
        assert tw.conv(x, x, stride=good).item() == 9
    with pytest.raises(tw.InvalidArgumentError, match="stride"):
        tw.conv(x, x, stride=stride)
