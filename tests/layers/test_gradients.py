"""`tw.conv_grad` and `tw.conv_transpose_grad` take what the forward functions take."""

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.cases import Case, as_data, as_weights
from tests.convolution.gradients.cases import check, true_gradients
from tests.reference import assert_close, conv, random


@pytest.mark.parametrize(
    "case",
    [
        Case((12, 12), (3, 3), 8, 8, batch=2, padding=1),
        Case((11, 12), (3, 2), 8, 8, groups=2, stride=(3, 2), dilation=(2, 1), padding=((0, 6), (2, 1))),
        Case((10, 11), (3, 3), 8, 8, stride=2, padding="same_lower", data_format="NXC", weights_format="XIO"),
        Case((11, 12), (1, 1), 8, 8, stride=3, dtype="float16"),
        Case((21,), (4,), 1, 1, groups=32, batch=2, stride=2, padding="same"),
    ],
)
def test_all_three_gradients(case):
    check(case, "auto")


@pytest.mark.parametrize("only", [(), ("x",), ("bias",), ("bias", "weight")])
def test_only_some_gradients(only):
    check(Case((12, 12), (3, 3), 8, 8, batch=2, padding=1), "auto", only=only)


@pytest.mark.parametrize("padding_mode", ["reflect", "replicate", "circular"])
def test_padding_modes_also_wider_than_the_input(padding_mode):
    check(Case((6, 3), (3, 3), 8, 8, batch=2, padding=((1, 2), (7, 4))), "auto", padding_mode=padding_mode)
    check(Case((1, 5), (3, 3), 8, 8, padding=((1, 1), (0, 1))), "auto", only=("x",), padding_mode=padding_mode)


def test_full_padding():
    dy, x, weight = random(1, 8, 8, 8), random(1, 8, 6, 6, seed=1), random(8, 8, 3, 3, seed=2)
    for ours, true in zip(tw.conv_grad(dy, x, weight, padding="full"), true_gradients(dy, x, weight, padding=2)):
        assert_close(ours, true)


@pytest.mark.parametrize(
    ("keywords", "formats"),
    [
        ({"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}, ("NCX", "IOX")),
        ({"stride": (2, 1), "dilation": 2, "output_padding": (3, 1), "padding": 0}, ("NXC", "XOI")),
    ],
)
def test_the_gradients_of_a_transposed_convolution(keywords, formats):
    x, weight = random(2, 8, 5, 6), random(8, 4, 3, 3, seed=1)
    dy = random(*tw.conv_transpose(x, weight, **keywords).shape, seed=2)
    data_format, weights_format = formats
    arrays = (as_data(dy, data_format), as_data(x, data_format), as_weights(weight, weights_format))
    dx, dweight, dbias = tw.conv_transpose_grad(
        *arrays, data_format=data_format, weights_format=weights_format, **keywords
    )
    window = {name: value for name, value in keywords.items() if name != "output_padding"}
    assert_close(dx, as_data(conv(dy, weight, **window)[..., :5, :6], data_format))
    assert_close(dweight, as_weights(true_gradients(x, dy, weight, **window)[1], weights_format))
    assert_close(dbias, dy.sum((0, 2, 3), np.float64))


def test_strides_are_kept_and_change_no_bit():
    arrays = random(2, 8, 12, 12), random(2, 8, 12, 12, seed=1), random(8, 8, 3, 3, seed=2)
    channels_last = [np.moveaxis(as_data(array, "NXC"), -1, 1) for array in arrays]
    results = tw.conv_grad(*channels_last, padding=1)
    assert [results.x.strides, results.weight.strides] == [array.strides for array in channels_last[1:]]
    for ours, dense in zip(results, tw.conv_grad(*arrays, padding=1)):
        assert dense.flags.c_contiguous and np.array_equal(ours, dense)


@pytest.mark.parametrize(
    ("batch", "channels", "filters", "size"), [(0, 8, 8, 5), (2, 0, 8, 5), (2, 8, 0, 5), (2, 8, 8, 0)]
)
def test_empty_arrays_give_zeros(batch, channels, filters, size):
    x, weight = random(batch, channels, size, 5), random(filters, channels, 3, 3)
    dy = np.ones_like(tw.conv(x, weight, padding=2))
    dx, dweight, dbias = tw.conv_grad(dy, x, weight, padding=2)
    assert np.array_equal(dx, np.zeros_like(x)) and np.array_equal(dweight, np.zeros_like(weight))
    assert np.array_equal(dbias, dy.sum((0, 2, 3)))


def test_a_wrong_dy_gets_a_clear_error():
    x, weight = random(1, 8, 6, 6), random(8, 8, 3, 3)
    for only in ("x", "weight", "bias"):
        with pytest.raises(tw.InvalidArgumentError, match=r"dy has shape \(1, 8, 6, 6\), but .* shape \(1, 8, 4, 4\)"):
            tw.conv_grad(x, x, weight, only=only)
    with pytest.raises(tw.InvalidArgumentError, match=r"dy has shape \(8, 8\), but .* shape \(1, 8, 8, 8\)"):
        tw.conv_transpose_grad(random(8, 8), x, weight)
    with pytest.raises(tw.InvalidArgumentError, match="dy has dtype float64, but the weight has float32"):
        tw.conv_grad(np.ones((1, 8, 4, 4)), x, weight)
    with pytest.raises(tw.InvalidArgumentError, match="only is 'dw', but must be one of x, weight, bias"):
        tw.conv_grad(random(1, 8, 4, 4), x, weight, only="dw")
