"""First layers, which read an image in either layout and quantise it themselves."""

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.convolution import test_integers as integers
from tests.models import check_each, node
from tests.quantised import Graph, assert_within_a_step, levels
from tests.reference import random
from tilewright.jit import products


def steps_of(model, *inputs):
    return [step.algorithm for step in model._runner.traced(list(inputs))[1]]


@pytest.mark.parametrize(
    ("channels", "taps", "window"),
    [
        (3, (7, 7), {"stride": 2, "padding": 3}),
        (1, (2, 5), {"stride": (3, 1), "padding": (4, 9), "dilation": (2, 1)}),
    ],
)
def test_floats_get_the_bits_of_direct_sums(target, channels, taps, window):
    x, weights = random(2, 11, 37, channels), random(19, channels, *taps)
    x[1, 4, 0] = np.inf
    found, direct = (
        tw.conv(
            x, np.transpose(weights, (2, 3, 1, 0)), data_format="NXC", weights_format="XIO", algorithm=name, **window
        )
        for name in ("stem", "direct")
    )
    np.testing.assert_array_equal(found, direct)
    reference.assert_close(np.moveaxis(found, -1, 1)[:1], reference.conv(np.moveaxis(x, -1, 1)[:1], weights, **window))


@pytest.mark.parametrize("types", ["bytes", "int16"])
def test_integer_sums_are_exact_though_a_run_fills_no_whole_lanes(target, monkeypatch, types):
    if products.may_saturate(target) and types == "bytes":
        types = "signed bytes"
        monkeypatch.setattr(products, "may_saturate", lambda target: False)
    x, weights = levels(2, 9, 23, 3), levels(1, 3, 3, 3, 29, dtype=np.int8)
    for padding, zero_point in [(0, 0), (1, 131), (7, 255)]:
        integers.check("stem", types, x, weights, zero_point, target, stride=2, padding=padding)
    integers.check("stem", types, np.full_like(x, 255), np.full_like(weights, -128), 0, target, stride=2)


def test_planes_of_any_size_are_read_where_they_lie(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    nodes = [node("Conv", "x w", "t", strides=[2, 2], pads=[1, 0, 2, 1]), node("MaxPool", "t", kernel_shape=[1, 2])]
    cases = [{"x": random(2, 3, *size)} for size in [(70, 90), (75, 99), (4, 2500), (5, 2300)]]
    check_each(nodes, cases, {"w": random(32, 3, 3, 3)})


def quantised_layer(x, zero, **window):
    graph = Graph()
    given = graph.input(x)
    image = graph.round_trip(given, 0.02, zero) if x.dtype.kind == "f" else graph.dequantise(given, 0.02, zero)
    weights = graph.dequantise(levels(32, 3, 3, 3, dtype=np.int8), 0.004, np.int8(0))
    sums = reference.conv(image.value, weights.value, stride=2, padding=1, dilation=window.get("dilations", 1))
    y = graph.op("Conv", [image, weights], sums, strides=[2, 2], pads=[1] * 4, **window)
    return graph, graph.quantise(y, 0.03, np.uint8(128))


@pytest.mark.parametrize("zero", [np.uint8(131), np.int8(-7)])
def test_the_quantiser_and_the_reorder_run_inside_the_layer(target, zero):
    x = random(2, 3, 41, 75)
    graph, y = quantised_layer(x, zero)
    model = graph.load(y, threads=2)
    assert steps_of(model, x)[0] == "stem"
    assert_within_a_step(model(x), y.value)
    np.testing.assert_array_equal(model(np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)), model(x))


def test_signed_levels_are_restated_inside_the_layer():
    x = levels(1, 3, 41, 75, dtype=np.int8)
    graph, y = quantised_layer(x, np.int8(5))
    model = graph.load(y)
    assert steps_of(model, x)[0] == "stem"
    assert_within_a_step(model(x), y.value)


def test_a_layer_that_is_no_stem_quantises_first():
    x = random(1, 3, 21, 25)
    graph, y = quantised_layer(x, np.uint8(131), dilations=[2, 2])
    assert_within_a_step(graph.run(y), y.value)
