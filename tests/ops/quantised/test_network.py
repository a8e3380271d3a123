"""A small quantised network with each kind of integer layer. Its scales are powers of two, so every level is exact."""

import numpy as np
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.compiler.passes.join_quantised.test_tables import spelled_out_hardswish
from tests.quantised import Graph, levels
from tests.reference import conv, random

U8, S8 = np.uint8, np.int8


def layer(graph, x, shape, zero, stride=1, groups=1):
    weights = graph.dequantise(levels(*shape, dtype=S8), 1 / 256, S8(0))
    padding = shape[-1] // 2
    sums = conv(x.value, weights.value, stride=stride, padding=padding, groups=groups)
    y = graph.op("Conv", [x, weights], sums, strides=[stride] * 2, pads=[padding] * 4, group=groups)
    return graph.round_trip(y, 1 / 16, zero)


def quantised_network(image):
    graph = Graph()
    x = graph.round_trip(graph.input(image), 1 / 32, S8(-7))
    x = layer(graph, x, (40, 3, 3, 3), U8(131), stride=2)
    x = layer(graph, x, (40, 1, 3, 3), S8(3), groups=40)
    x = graph.dequantise(spelled_out_hardswish(graph, x, ()), 1 / 16, U8(5))
    x = layer(graph, x, (24, 40, 1, 1), U8(120))
    return graph, layer(graph, x, (24, 1, 5, 5), U8(101), stride=2, groups=24)


def test_every_level_is_exact_whatever_the_image_holds():
    image = random(2, 3, 21, 39)
    image[0, :, 0, :4] = [np.inf, -np.inf, 3e38, -(2.0**31)]
    graph, result = quantised_network(image)
    model = graph.load(result, threads=2)
    assert_array_equal(model(image), result.value)
    # NaN quantises to the lowest level.
    assert_array_equal(model(np.where(image == -np.inf, np.nan, image)), result.value)


def test_a_compiled_file_serves_a_range_of_sizes(tmp_path):
    graph, result = quantised_network(random(1, 3, 21, 39))
    graph.load(result).save(tmp_path / "network.tw", {"x0": (1, 3, (20, 24), (36, 40))})
    compiled = tw.load(tmp_path / "network.tw", jit=False, threads=2)
    for image in (random(1, 3, 20, 40), random(1, 3, 24, 37)):
        assert_array_equal(compiled(image), quantised_network(image)[1].value)
