"""DynamicQuantizeLSTM in integers, against a float64 LSTM that quantises each row as DynamicQuantizeLinear does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit

from tests.models import load, node
from tests.quantised import levels
from tests.reference import random

SIZE, INPUTS = 19, 37


def rounded_rows(x):
    low = x.min(-1, keepdims=True, initial=0)
    scale = np.maximum((x.max(-1, keepdims=True, initial=0) - low) / 255, 1e-300)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale


def reference(x, w, r, bias):
    state = cell = np.zeros((x.shape[1], SIZE))
    states = []
    for frame in x.astype(np.float64):
        i, o, f, c = np.split(rounded_rows(frame) @ w + rounded_rows(state) @ r + bias.reshape(2, -1).sum(0), 4, -1)
        cell = cell * expit(f) + np.tanh(c) * expit(i)
        states.append(state := np.tanh(cell) * expit(o))
    return np.array(states)


def layer(x, dtype, by_gate, **options):
    """A bidirectional layer, and its exact result."""
    shape = (2, 4 * SIZE) if by_gate else (2,)
    constants = {"bias": random(2, 8 * SIZE)}
    weights = []
    for name, depth in (("w", x.shape[-1]), ("r", SIZE)):
        values = levels(2, depth, 4 * SIZE, dtype=dtype)
        scale = np.float32((levels(*shape, seed=depth) + 100.0) / 2**16)
        zero = np.zeros(shape, dtype) if dtype is np.int8 else levels(*shape) // 4 + np.uint8(96)
        constants |= {name: values, f"{name}s": scale, f"{name}z": zero}
        weights.append((values - zero.reshape(2, 1, -1).astype(float)) * scale.reshape(2, 1, -1))
    attributes = {"domain": "com.microsoft", "hidden_size": SIZE, "direction": "bidirectional"}
    model = load(
        [node("DynamicQuantizeLSTM", "x w r bias _ _ _ _ ws wz rs rz", **attributes)], {"x": x}, constants, **options
    )
    forward, backward = zip(*weights, constants["bias"])
    return model, np.stack([reference(x, *forward), reference(x[::-1], *backward)[::-1]], 1)


def assert_matches(found, expected):
    """A state next to a tie may round the other way, which moves its sequence a little from then on."""
    errors = np.abs(found - expected)
    assert np.median(errors) < 1e-6 and errors.max() < 5e-3


@pytest.mark.parametrize("batch", [1, 11])
def test_symmetric_weights(target, batch):
    x = random(5, batch, INPUTS)
    x[1] = 0
    x[2] = np.abs(x[2])
    model, expected = layer(x, np.int8, by_gate=False)
    assert_matches(model(x), expected)


def test_a_wide_frame_has_one_range_on_every_cpu(target):
    # The first element sets a step of 1/1024, under which all the others round to 0.
    x = np.float32(levels(2, 3, 17_000) / 2**20)
    x[..., 0] = 255 / 1024
    model, expected = layer(x, np.int8, by_gate=False)
    assert_matches(model(x), expected)


def test_a_left_operand_of_signed_bytes(signed_bytes):
    x = random(5, 2, INPUTS)
    model, expected = layer(x, np.int8, by_gate=False)
    assert_matches(model(x), expected)


@pytest.mark.parametrize(("dtype", "by_gate"), [(np.int8, True), (np.uint8, False), (np.uint8, True)])
def test_scales_and_zero_points_of_any_form(dtype, by_gate):
    x = random(5, 2, INPUTS)
    model, expected = layer(x, dtype, by_gate)
    assert_matches(model(x), expected)
    assert {step.precision for step in model.explain(x).steps} & {"int8", "int16"}


def test_a_sequence_does_not_depend_on_its_batch_and_passes_nan_on():
    x = random(5, 11, INPUTS)
    model, _ = layer(x, np.int8, by_gate=False, threads=2)
    x[2, 1, 5] = np.nan
    x[:, 2] *= 1e6
    together = model(x)
    assert_array_equal(together[:, :, :1], model(x[:, :1]))
    assert np.isnan(together[2:, 0, 1]).all() and np.isfinite(together[:2, 0, 1]).all()
