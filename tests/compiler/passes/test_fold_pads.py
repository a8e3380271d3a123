"""A Pad of zeros joins the convolution after it, and every other Pad stays."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, load, node, run, steps
from tests.reference import random

X = random(2, 4, 7, 6)
CONSTANTS = {
    "w": random(8, 4, 3, 3),
    "wider": random(8, 5, 3, 3),
    "pads": [0, 0, 1, 0, 0, 0, 2, 5],
    "crop": [0, 0, -1, 1, 0, 0, 1, 1],
    "channel": [0, 1, 1, 1, 0, 0, 1, 1],
    "pair": [2, 1],
    "last": [-1],
    "zero": np.float32(0),
    "one": np.float32(1),
}


def has_pad(nodes, outputs="y", opset=19):
    return "Pad" in steps(check(nodes, {"x": X}, CONSTANTS, outputs, opset), X)


@pytest.mark.parametrize("inputs", ["x pads", "x pads zero", "x pair _ last"])
@pytest.mark.parametrize("attributes", [{}, {"pads": [1, 0, 2, 1], "strides": [2, 2]}, {"auto_pad": "VALID"}])
def test_zeros_join_the_convolution(inputs, attributes):
    assert not has_pad([node("Pad", inputs, "p"), node("Conv", "p w", **attributes)])


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_an_old_pad_has_its_value_as_an_attribute(value):
    nodes = [node("Pad", "x", "p", pads=CONSTANTS["pads"], value=value), node("Conv", "p w")]
    assert has_pad(nodes, opset=10) == bool(value)


@pytest.mark.parametrize(
    ("pad", "conv"),
    [
        (node("Pad", "x pads one", "p"), node("Conv", "p w")),
        (node("Pad", "x pads", "p", mode="reflect"), node("Conv", "p w")),
        (node("Pad", "x crop", "p"), node("Conv", "p w")),
        (node("Pad", "x channel", "p"), node("Conv", "p wider")),
        (node("Pad", "x pads", "p"), node("Conv", "p w", auto_pad="SAME_UPPER")),
    ],
)
def test_any_other_pad_stays(pad, conv):
    assert has_pad([pad, conv])


def test_a_padded_tensor_that_is_also_an_output_keeps_its_zeros():
    assert has_pad([node("Pad", "x pads", "p"), node("Conv", "p w")], "y p")


def test_padding_alone_may_make_the_map():
    constants = {"w": CONSTANTS["w"], "b": random(8), "pads": [0, 0, 2, 0, 0, 0, 2, 0]}
    y = run([node("Pad", "x pads", "p"), node("Conv", "p w b")], {"x": X[:, :, :0]}, constants)
    np.testing.assert_array_equal(y, np.broadcast_to(constants["b"][:, None, None], (2, 8, 2, 4)))


def test_a_broken_pad_is_still_named():
    with pytest.raises(tw.InvalidArgumentError, match="Pad 'p'"):
        load([node("Pad", "x pair", "p"), node("Conv", "p w")], {"x": X}, CONSTANTS)(X)
