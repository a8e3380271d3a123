"""DFT and STFT against NumPy's transforms in float64, and the windows."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, load, node, run
from tests.reference import assert_close, random


def as_complex(x):
    return x[..., 0].astype(complex) + (1j * x[..., 1].astype(complex) if x.shape[-1] == 2 else 0)


def as_parts(z):
    return np.stack([z.real, z.imag], axis=-1)


def test_a_transform_on_every_target(target):
    x = random(19, 12, 2)
    assert_close(run([node("DFT", "x")], {"x": x}), as_parts(np.fft.fft(as_complex(x))), 1e-6)


@pytest.mark.parametrize("length", [1, 2, 17, 7 * 11 * 13, 400, 4096, 10007])
def test_any_length_there_and_back(length):
    x = random(3, length, 2)
    spectrum, again = run([node("DFT", "x", "z"), node("DFT", "z", inverse=1)], {"x": x}, outputs="z y")
    assert_close(spectrum, as_parts(np.fft.fft(as_complex(x))), 2e-6)
    assert_close(again, x, 2e-6)


@pytest.mark.parametrize("length", [1, 2, 5, 6, 9, 20])
def test_one_sided_transforms_cut_or_pad_their_input(length):
    x, constants = random(6, 3, 5, 2, dtype=np.float64), {"n": length, "axis": 0}
    y = run([node("DFT", "x n axis", onesided=1)], {"x": x[..., :1]}, constants, opset=20)
    assert_close(y, as_parts(np.fft.rfft(x[..., 0], length, 0)), 1e-14)
    y = run([node("DFT", "x n axis", onesided=1, inverse=1)], {"x": x}, constants, opset=20)
    assert_close(y, np.fft.irfft(as_complex(x), length, 0)[..., None], 1e-14)


@pytest.mark.parametrize("shape", [(2, 203), (2, 203, 1), (1, 20, 1), (2, 57, 2)])
def test_frames_are_windowed_and_transformed(shape):
    x, window, is_real = random(*shape), random(20), shape[-1] != 2
    y = run([node("STFT", "x hop window", onesided=int(is_real))], {"x": x}, {"hop": 5, "window": window})
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x.reshape(*shape[:2], -1)), 20, 1)[:, ::5]
    assert_close(y, as_parts(np.fft.fft(frames * window))[:, :, : 11 if is_real else 20], 1e-6)
    # A phase is computed from these, so their sign must not be noise.
    assert not is_real or not y[:, :, [0, 10], 1].any()


@pytest.mark.parametrize(("length", "real_frequencies"), [(17, [0]), (34, [0, 17])])
def test_real_frequencies_are_exactly_real_at_a_length_with_a_large_prime(length, real_frequencies):
    x = random(3, length, 1)
    y = run([node("DFT", "x")], {"x": x})
    assert_close(y, as_parts(np.fft.fft(as_complex(x))), 2e-6)
    assert not y[:, real_frequencies, 1].any()


@pytest.mark.parametrize("kind", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_a_window_of_a_given_size_feeds_a_transform(kind):
    nodes = [node(kind, "size", "window"), node("STFT", "x hop window")]
    check(nodes, {"x": random(1, 99, 1), "size": np.array(16)}, {"hop": 7}, "y window")


def test_the_mel_bands_are_a_constant():
    constants = {"bands": 40, "n": 400, "rate": 16000, "low": np.float32(20), "high": np.float32(7600)}
    model = check([node("MelWeightMatrix", "bands n rate low high")], {}, constants)
    assert not any(step.is_host for step in model.explain().steps)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (node("DFT", "x zero"), "length is 0"),
        (node("DFT", "x huge"), "the most is"),
        (node("DFT", "x", axis=-1), "real and imaginary parts"),
        (node("DFT", "window"), "1 or 2 parts"),
        (node("STFT", "x zero window"), "no frames"),
        (node("STFT", "x nine _ nine"), "a signal of 8 samples has no frames of 9"),
        (node("STFT", "x nine window nine"), r"the window has shape \(4,\)"),
    ],
)
def test_errors_name_the_cause(source, message):
    x = random(1, 8, 1)
    with pytest.raises(tw.Error, match=f"{source.op_type} 'y'.*{message}"):
        load([source], {"x": x}, {"zero": 0, "nine": 9, "huge": 2**30, "window": random(4)})(x)
