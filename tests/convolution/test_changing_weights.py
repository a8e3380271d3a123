"""Large weights that are given in each call are transformed as they are used, to the same bits."""

import numpy as np

import tilewright as tw
from tests.convolution.cases import Case
from tests.convolution.gradients.cases import check
from tilewright.convolution.winograd_in_blocks import InBlocks

CASE = Case((13, 14), (3, 3), 203, 270, batch=2, padding=1)


def test_weights_in_blocks_give_the_bits_of_stored_ones(target, monkeypatch):
    lowered, lower = [], InBlocks.lower
    monkeypatch.setattr(InBlocks, "lower", lambda *given: lowered.append(lower(*given)))
    x, weight, bias = CASE.arrays()
    result = tw.conv(x, weight, bias, padding=1, algorithm="winograd2")
    assert len(lowered) == 1
    assert np.array_equal(result, tw.Conv(weight, bias, padding=1, algorithm="winograd2")(x))


def test_the_inputs_gradient_packs_reversed_taps(target):
    check(CASE, "winograd2", only=("x",))
