"""An atan2 that arrives in pieces gives PyTorch's values, and near misses give what the file says."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.models import check, node, run
from tests.reference import random

VALUES = np.float32([0, -0.0, 1, -1, 0.3, -7, 1e-30, -1e30, np.inf, -np.inf, np.nan])
PAIRS = {"im": VALUES[:, None], "re": VALUES}
NUMBERS = {"nil": np.float32(0), "pi": np.float32(np.pi)}
with np.errstate(invalid="ignore"):
    ANGLES = np.arctan2(*(x.astype(np.float64) for x in PAIRS.values()))


def spelled_out(output="y", above="im nil", left="re nil", half_turn="pi"):
    return [
        node("Div", "im re", "slope"),
        node("Atan", "slope", "angle"),
        node("Greater", above, "above"),
        node("Add", f"angle {half_turn}", "up"),
        node("Sub", "angle pi", "down"),
        node("Where", "above up down", "opposite"),
        node("Less", left, "left"),
        node("Where", "left opposite angle", output),
    ]


@pytest.mark.parametrize("exact", [False, True])
def test_the_axes_and_the_origin_have_their_angles(exact):
    assert_allclose(run(spelled_out(), PAIRS, NUMBERS, exact=exact), ANGLES, rtol=1e-7, atol=1e-37)


def test_the_newer_exporter_still_turns_nan_into_zero():
    nodes = [*spelled_out("raw"), node("IsNaN", "raw", "undefined"), node("Where", "undefined nil raw")]
    assert_allclose(run(nodes, PAIRS, NUMBERS), np.nan_to_num(ANGLES), rtol=1e-7, atol=1e-37)


def test_other_readers_keep_the_pieces():
    angles, left, _ = run(spelled_out(), PAIRS, NUMBERS, outputs="y left angle")
    assert_allclose(angles, ANGLES, rtol=1e-7, atol=1e-37)
    assert_array_equal(left, VALUES < 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_older_exporter_in_each_type(dtype):
    torch = pytest.importorskip("torch")

    class Angle(torch.nn.Module):
        def forward(self, y, x):
            return torch.atan2(y, x)

    y, x = np.array([[0, 0, 1, -2, 3], [0, -1, 0, -1, 2]], dtype)
    file = io.BytesIO()
    torch.onnx.export(Angle(), (torch.from_numpy(y), torch.from_numpy(x)), file, dynamo=False)
    assert_allclose(tw.load(file.getvalue())(y, x), np.arctan2(y, x), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("change", [{"above": "re nil"}, {"left": "re three"}, {"half_turn": "three"}], ids=str)
def test_a_near_miss_is_left_alone(change):
    parts = random(2, 40)
    check(spelled_out(**change), {"im": parts[0], "re": parts[1]}, {**NUMBERS, "three": np.float32(3)})


@pytest.mark.parametrize("length", [15, 16, 20, 34, 400])
def test_the_phases_of_silence_and_of_a_negative_mean(length):
    nodes = [
        node("STFT", "x length window", "z"),
        node("Gather", "z first", "re", axis=3),
        node("Gather", "z second", "im", axis=3),
        *spelled_out(),
    ]
    # A Blackman window starts just below 0, which makes a negative zero of silence.
    constants = {**NUMBERS, "length": length, "window": np.float32(np.blackman(length)), "first": 0, "second": 1}
    signals = np.float32([[0], [-1]]).repeat(3 * length, axis=1)
    (silence, negative), imaginary = run(nodes, {"x": signals}, constants, outputs="y im")
    assert not silence.any() and not imaginary[0].any()
    assert (negative[:, 0] == NUMBERS["pi"]).all()
