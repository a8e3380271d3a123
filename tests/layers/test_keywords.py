"""`padding_mode`, `padding="full"`, `out=`, and torch's parameters as weights."""

import pickle
import re

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.reference import assert_close, random

NUMPY_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
X = random(2, 3, 9, 11)
WEIGHT = random(3, 3, 3, 3, seed=1)
BIAS = random(3, seed=2)
DEPTHWISE = random(3, 1, 3, 3, seed=3)
POINTWISE = random(3, 3, 1, 1, seed=4)
CALLS = {
    "conv": lambda x, **options: tw.conv(x, WEIGHT, BIAS, padding=1, **options),
    "Conv": lambda x, **options: tw.Conv(WEIGHT, BIAS, padding=1)(x, **options),
    "conv_transpose": lambda x, **options: tw.conv_transpose(x, WEIGHT, BIAS, padding=1, **options),
    "separable_conv": lambda x, **options: tw.separable_conv(x, DEPTHWISE, POINTWISE, BIAS, padding=1, **options),
}


def padded(x, mode, *widths):
    return np.pad(x, [(0, 0), (0, 0), *widths], NUMPY_MODES[mode])


@pytest.mark.parametrize("mode", NUMPY_MODES)
def test_each_padding_mode_is_torchs(mode):
    torch = pytest.importorskip("torch")
    module = torch.nn.Conv2d(3, 3, 3, padding=(1, 2), padding_mode=mode)
    expected = module(torch.from_numpy(X)).detach().numpy()
    assert_close(tw.conv(X, module.weight, module.bias, padding=(1, 2), padding_mode=mode), expected)
    layer = pickle.loads(pickle.dumps(tw.Conv(module.weight, module.bias, padding=(1, 2), padding_mode=mode)))
    assert_close(layer(X), expected)
    assert layer.explain(X).algorithm


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_may_be_wider_than_the_input(mode):
    x = random(1, 2, 4)
    weight = random(2, 2, 3)
    expected = reference.conv(padded(x, mode, (9, 6)), weight)
    assert_close(tw.conv(x, weight, padding=[(9, 6)], padding_mode=mode), expected)


def test_same_with_a_stride_pads_each_size_by_its_own_widths():
    layer = tw.Conv(WEIGHT, stride=2, padding="same", padding_mode="reflect", data_format="NXC")
    for size, widths in ((9, (1, 1)), (10, (0, 1))):
        x = random(1, 3, size, size)
        expected = reference.conv(padded(x, "reflect", widths, widths), WEIGHT, stride=2)
        assert_close(np.moveaxis(layer(np.moveaxis(x, 1, -1)), -1, 1), expected)


def test_a_separable_layer_pads_its_first_part():
    result = tw.separable_conv(X, DEPTHWISE, POINTWISE, padding=1, padding_mode="circular")
    assert_close(
        result, reference.conv(reference.conv(padded(X, "circular", (1, 1), (1, 1)), DEPTHWISE, groups=3), POINTWISE)
    )


def test_full_padding_gives_every_window_that_touches_the_input():
    signal = random(40)
    taps = random(7, seed=1)
    assert_close(
        tw.conv(signal[None, None], taps[None, None], padding="full")[0, 0], np.correlate(signal, taps, "full")
    )
    weight = random(3, 2, 3, 4)
    result = tw.conv(X, weight, padding="full", dilation=(2, 1), weights_format="XIO")
    assert_close(result, reference.conv(X, weight.transpose(3, 2, 0, 1), padding=(4, 1), dilation=(2, 1)))


@pytest.mark.parametrize("call", CALLS)
def test_out_takes_the_result_in_any_layout(call):
    expected = CALLS[call](X)
    whole = np.full((2, 3, 9, 22), np.nan, np.float32)
    channels_last = np.empty((2, 9, 11, 3), np.float32).transpose(0, 3, 1, 2)
    for out in (np.empty_like(expected), channels_last, whole[..., ::-2]):
        assert CALLS[call](X, out=out) is out
        assert np.array_equal(out, expected)
    assert np.isnan(whole[..., ::2]).all()


@pytest.mark.parametrize("call", CALLS)
def test_out_may_be_the_input(call):
    x = X.copy()
    assert np.array_equal(CALLS[call](x, out=x), CALLS[call](X))


def test_out_of_half_precision():
    x = X.astype(np.float16)
    weight = WEIGHT.astype(np.float16)
    assert np.array_equal(tw.conv(x, weight, padding=1, out=np.empty_like(x)), tw.conv(x, weight, padding=1))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("out", "message"),
    [
        (X[:1].copy(), "out is float32 of shape (1, 3, 9, 11), but the result is float32 of (2, 3, 9, 11)"),
        (X.astype(np.float64), "out is float64 of shape"),
        (np.broadcast_to(X, X.shape), "out is read-only"),
        ([0.0], "out is a list, but must be a NumPy array"),
    ],
)
def test_an_out_that_cannot_take_the_result_is_refused(call, out, message):
    with pytest.raises(tw.InvalidArgumentError, match=re.escape(message)):
        CALLS[call](X, out=out)


@pytest.mark.parametrize(
    ("x", "mode", "message"),
    [
        (X, "wrap", "padding_mode is 'wrap', but must be one of zeros, reflect, replicate, circular"),
        (X, None, "padding_mode is None"),
        (X[0], "reflect", "the input has shape (3, 9, 11), but a kernel of (3, 3) needs 4 axes"),
        (X[:, :, :0], "reflect", "padding_mode='reflect' has nothing to copy"),
    ],
)
def test_padding_that_cannot_be_made_is_refused(x, mode, message):
    with pytest.raises(tw.InvalidArgumentError, match=re.escape(message)):
        tw.conv(x, WEIGHT, padding=2, padding_mode=mode)


def test_a_call_that_is_remembered_still_sees_the_environment(monkeypatch):
    tw.conv(X, WEIGHT)
    monkeypatch.setenv("TILEWRIGHT_THREADS", "many")
    with pytest.raises(tw.InvalidArgumentError, match="TILEWRIGHT_THREADS"):
        tw.conv(X, WEIGHT)
