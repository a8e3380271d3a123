"""The kernels on planes: `planar`, and the forms of other algorithms that an NCX layer runs."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.convolution.cases import Case
from tests.models import check, node
from tests.reference import assert_close, conv, random
from tilewright.convolution.algorithm import Cost, NotApplicable
from tilewright.convolution.geometry import slide
from tilewright.convolution.planar import OnPlanes, Planar, PlanarProduct
from tilewright.convolution.planes.direct import DirectByPixels
from tilewright.convolution.problem import Problem
from tilewright.jit import FLOAT32
from tilewright.jit.target import BASELINE
from tilewright.layers.stack import shared_stack


@pytest.fixture(autouse=True)
def plain_form(take_form):
    """The form for few pixels has tests of its own."""
    take_form("planar", "")


@pytest.fixture
def forms(monkeypatch, take_form):
    """Makes an NCX layer take its planar form wherever it has one, and lists those that are lowered."""
    lowered, lower = [], OnPlanes.lower

    def record(self, planner, operands):
        lowered.append(type(self))
        lower(self, planner, operands)

    monkeypatch.setattr(OnPlanes, "lower", record)
    # Patches are taken for many filters, and blocks of pixels for few.
    monkeypatch.setattr(PlanarProduct, "cost", lambda self: Cost(self.target, 1e-3, 0, 0))
    monkeypatch.setattr(DirectByPixels, "cost", lambda self: Cost(self.target, 1e-4 * self.filters, 0, 0))
    take_form("direct", "")
    return lowered


def check_form(case, algorithm, forms, kind):
    """The form is right, and gives the bits of the channels-last kernel."""
    forms.clear()
    shared_stack.cache_clear()
    case.check(algorithm, threads=2)
    assert forms == [kind]
    expected = replace(case, data_format="NXC").run(algorithm=algorithm)
    np.testing.assert_array_equal(case.run(algorithm=algorithm, threads=2), expected)


def test_planar_on_ragged_sizes(target):
    for width in (1, 3, 7, 16, 17, 35, 70):
        Case((3, width), (3, 3), 9, 7, padding=1, batch=2).check("planar")
    Case((5, 6), (3, 2), 300, 13, groups=2, dilation=(2, 3), padding=[(4, 0), (19, 21)]).check("planar", threads=3)


def test_a_depthwise_layer_on_planes(target, forms):
    for size in ((1, 1), (7, 7), (9, 17), (70, 35)):
        case = Case(size, (3, 4), 1, 2, groups=3, batch=2, dilation=(2, 1), padding=[(4, 1), (2, 19)])
        check_form(case, "depthwise", forms, DirectByPixels)


@pytest.mark.parametrize(
    "case",
    [
        Case((9, 41), (3, 3), 5, 20, stride=2, padding=1, activation="silu", data_format="NXC"),
        Case((200,), (5,), 3, 7, stride=3, padding=7, weights_format="XIO", dtype="float64"),
        Case((4, 5, 6), (2, 3, 2), 3, 4, padding=1, has_bias=False),
        Case((2, 2), (1, 1), 2500, 1100),
    ],
    ids=str,
)
def test_planar_with_any_window(case):
    case.check("planar", threads=2)


@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        (Case((19, 41), (3, 3), 3, 20, stride=2, padding=1, activation="silu", batch=2), "direct"),
        (Case((9, 11), (1, 1), 2500, 7), "pointwise"),
        (Case((9, 11), (1, 1), 5, 7, groups=2, stride=2), "pointwise"),
    ],
    ids=str,
)
def test_a_product_on_planes_gives_the_bits_of_channels_last(forms, case, algorithm):
    check_form(case, algorithm, forms, PlanarProduct)


def test_blocks_of_pixels_give_the_bits_of_channels_last(forms):
    check_form(Case((19, 41), (3, 3), 3, 9, stride=2, padding=1, batch=2), "direct", forms, DirectByPixels)
    check_form(Case((9, 11), (3, 3), 1, 16), "depthwise", forms, DirectByPixels)


@pytest.mark.parametrize(
    "case", [Case((2500,), (9,), 1, 1, groups=3, padding=4), Case((21, 40), (3, 3), 1, 1, groups=5, stride=2)], ids=str
)
def test_long_and_strided_depthwise_layers_on_planes(forms, case):
    check_form(case, "depthwise", forms, DirectByPixels)


@pytest.mark.parametrize(("shape", "groups"), [((20, 3, 3, 3), 1), ((20, 3, 1, 1), 1), ((3, 1, 3, 3), 3)], ids=str)
def test_one_lowering_on_planes_serves_a_class(forms, shape, groups):
    weight = random(*shape)
    for batch, height, width in ((3, 17, 32), (4, 20, 23), (3, 22, 26)):
        x = random(batch, 3, height, width)
        assert_close(tw.conv(x, weight, groups=groups, threads=2), conv(x, weight, groups=groups), 2e-5)
    assert len(forms) == 1


def test_planar_writes_a_transposed_convolution():
    x, weight = random(2, 5, 6, 7), random(5, 9, 3, 3)
    expected = tw.conv_transpose(x, weight, padding=(1, 3), algorithm="direct")
    assert_close(tw.conv_transpose(x, weight, padding=(1, 3), algorithm="planar"), expected, 2e-5)


def test_only_weights_that_change_are_read_in_place():
    x, weight = random(1, 256, 7, 7), random(256, 256, 3, 3)
    changed = weight.copy()
    assert np.array_equal(tw.conv(x, changed, padding=1), tw.conv(x, weight, padding=1, algorithm="planar"))
    changed *= 2
    assert np.array_equal(tw.conv(x, changed, padding=1), 2 * tw.conv(x, weight, padding=1))
    with pytest.raises(tw.UnsupportedError, match="weights that change"):
        tw.Conv(weight, algorithm="planar")(x)


def test_a_model_whose_weights_are_an_input_keeps_its_residual():
    inputs = {"x": random(2, 256, 3, 4), "w": random(256, 256, 3, 3), "r": random(2, 256, 3, 4)}
    check([node("Conv", "x w", "c", pads=[1] * 4), node("Add", "c r")], inputs)


def test_a_result_does_not_take_the_place_of_the_weights_that_are_read_in_place(forms):
    """The residual is a view of the weights, and every block of pixels reads all of them."""
    nodes = [node("Relu", "v", "w"), node("Reshape", "w shape", "r"), node("Conv", "x w", "c"), node("Add", "c r")]
    inputs = {"x": random(1, 576, 24, 24), "v": random(576, 576, 1, 1, seed=1)}
    check(nodes, inputs, {"shape": np.array([1, 576, 24, 24])}, fixed=True)
    assert forms == [Planar]


def test_a_sum_that_direct_makes_in_parts_has_no_planar_form():
    target = replace(BASELINE, l2_bytes=4 << 20)
    problem = Problem(FLOAT32, 1, 1, 40, 5, slide((2000,), (1000,)))
    with pytest.raises(NotApplicable, match="40000 terms"):
        PlanarProduct(problem, target, problem.channels, taps_first=True)
