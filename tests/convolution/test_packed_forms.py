"""A layer keeps its plain panels and at most three other forms, and no bit depends on which ones it keeps."""

import numpy as np
import pytest

from tests.models import load, node
from tests.reference import assert_close, conv, random
from tilewright.convolution import fft, tuning
from tilewright.convolution.selector import select
from tilewright.convolution.winograd import Winograd
from tilewright.model import runner_of


def layer(weights):
    x = np.zeros((1, weights.shape[1], 1, 1), np.float32)
    return load([node("Conv", "x w", pads=[weights.shape[-1] // 2] * 4)], {"x": x}, {"w": weights}, threads=1)


def forms_of(model):
    """The numbers of the layer's plain forms, and of its others."""
    (weights,) = runner_of(model).units._constants.values()
    is_plain = [key.is_permutation for key in weights.buffer.prepared]
    return is_plain.count(True), is_plain.count(False)


def with_outlier(*shape):
    """Data on which a transform redoes some outputs from the plain panels."""
    x = random(*shape)
    x[0, :, 0, 0] = 1e8
    return x


def assert_right_in_either_order(weights, inputs):
    """Gives the two models, which have met the inputs in opposite orders."""
    forwards = layer(weights)
    backwards = layer(weights)
    results = [backwards(x) for x in inputs[::-1]][::-1]
    for x, result in zip(inputs, results):
        np.testing.assert_array_equal(forwards(x), result)
        reach = weights.shape[-1] // 2
        beside_outlier = (..., slice(reach + 1, None))
        assert_close(result[beside_outlier], conv(x, weights, padding=reach)[beside_outlier], 1e-4)
    return forwards, backwards


def test_panel_widths_add_no_forms(monkeypatch):
    # This target runs anywhere, and halves its panels on small maps as AVX-512 does.
    monkeypatch.setenv("TILEWRIGHT_ISA", "baseline")
    wished = set()
    lower = Winograd.lower

    def noting(self, *given):
        wished.add((self.scheme, self.on_the_fly, self.tiling.width))
        lower(self, *given)

    monkeypatch.setattr(Winograd, "lower", noting)
    inputs = [with_outlier(n, 64, h, w) for n, h, w in [(2, 9, 3), (2, 9, 10), (1, 2, 33), (1, 5, 5), (1, 28, 28)]]
    models = assert_right_in_either_order(random(64, 64, 3, 3, seed=1), inputs)
    transforms = {form[:2] for form in wished}
    if len(wished) == len(transforms):
        pytest.skip("this CPU's estimates choose one panel width at all these sizes")
    assert [forms_of(model) for model in models] == [(1, len(transforms))] * 2


def test_a_fourth_form_is_made_in_each_run(monkeypatch):
    # How many sizes of tile the estimates choose depends on the CPU, so each size is given its largest tile.
    tilings = fft._tilings
    monkeypatch.setattr(fft, "_tilings", lambda window: tilings(window)[-1:])
    monkeypatch.setattr(tuning, "select", lambda problem, target, *_: select.__wrapped__(problem, target, "fft"))
    weights = random(24, 16, 13, 13, seed=1)
    sizes = [(8, 8), (8, 40), (40, 8), (40, 40), (20, 130), (130, 20)]
    models = assert_right_in_either_order(weights, [with_outlier(2, 16, *size) for size in sizes])
    assert [forms_of(model) for model in models] == [(1, 3)] * 2
    kept = [set(next(iter(runner_of(model).units._constants.values())).buffer.prepared) for model in models]
    assert kept[0] != kept[1]
