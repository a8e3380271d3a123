"""Depthwise layers with several taps in a lane, against exact sums."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.convolution.test_integers import check, levels, problem_of
from tests.models import check_each, node
from tests.quantised import Graph
from tilewright.convolution import band_choice
from tilewright.convolution.selector import select
from tilewright.jit import RegisterTile, current_target, products
from tilewright.jit.kernel import assembly, trace
from tilewright.jit.products import BYTE_PRODUCTS, INT16_PRODUCTS, SIGNED_BYTE_PRODUCTS
from tilewright.jit.target import AVX2, AVX512_VNNI, NEON, NEON_DOT
from tilewright.kernels.convolution.integer_depthwise import IntegerDepthwiseOptions
from tilewright.kernels.convolution.sliding_tiles import depthwise


def filters(channels, *taps):
    return levels(channels, *taps, 1, 1, dtype=np.int8)


@pytest.fixture
def four_terms(monkeypatch):
    """Any CPU then multiplies four bytes in a lane, if need be in the plain form."""
    monkeypatch.setattr(products, "has_dot_products", lambda target: True)


@pytest.mark.parametrize("types", ["bytes", "int16"])
@pytest.mark.parametrize(("channels", "taps", "stride"), [(83, 3, 1), (32, 5, 2)])
def test_sums_are_exact_with_extreme_levels_ragged_channels_and_padding(
    target, four_terms, types, channels, taps, stride
):
    x, weights = levels(2, 7, 11, channels), filters(channels, taps, taps)
    for padding, zero_point in [(0, 0), (1, 131), (6, 255)]:
        check("depthwise", types, x, weights, zero_point, target, stride=stride, padding=padding)
    check("depthwise", types, np.full_like(x, 255), np.full_like(weights, -128), 0, target, stride=stride)


@pytest.mark.parametrize(
    ("types", "taps", "stride"),
    [("signed bytes", (7, 7), 1), ("bytes", (3, 3), 2), ("bytes", (4, 2), 1), ("int16", (1, 7), 1)],
)
def test_other_windows_on_lines_of_several_tiles(four_terms, types, taps, stride):
    target = replace(current_target(), checked=True, l1_bytes=8 << 10)
    check("depthwise", types, levels(1, 9, 75, 144), filters(144, *taps), 77, target, stride=stride, padding=2)


@pytest.mark.parametrize("types", ["bytes", "signed bytes", "int16"])
def test_words_of_nothing_but_padding_are_left_out_of_the_zero_points_share(four_terms, types):
    target = replace(current_target(), checked=True)
    for height, padding in [(1, 3), (2, 3), (5, 3), (3, 12)]:
        check("depthwise", types, levels(2, height, 5, 40), filters(40, 7, 7), 201, target, padding=padding)


def test_weights_that_outgrow_int8():
    weights = filters(24, 3, 3).astype(np.int16) * 2 + 1
    check("depthwise", "int16", levels(1, 6, 9, 24), weights, 200, current_target(), padding=1)


def test_open_sizes_dilation_and_a_zero_point_that_is_an_input():
    conv = node("ConvInteger", "x w zero", group=48, dilations=[2, 3], pads=[3, 0, 1, 4])
    cases = [
        {"x": levels(2, 48, height, width), "zero": np.array(height, np.uint8)}
        for height, width in [(20, 30), (21, 33)]
    ]
    check_each([conv], cases, {"w": levels(48, 1, 5, 3) // 2})


def test_the_selector_takes_integers_where_they_are_faster():
    x, weights = levels(1, 56, 56, 128), filters(128, 3, 3)
    choices = [select(problem_of(x, weights, 0, each, 128), each) for each in (AVX512_VNNI, NEON_DOT, AVX2, NEON)]
    assert [choice.algorithm.problem.number_format.name for choice in choices] == ["int8", "int8", "int16", "float32"]


@pytest.mark.parametrize(("form", "stride"), [("dp", 1), ("pd", 1), ("pdp", 1), ("pdp", 2)])
def test_a_band_gives_the_bits_of_its_layers(monkeypatch, form, stride):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    graph = Graph()
    y = graph.input(levels(2, 64, 13, 139))
    for letter in form:
        shape = (64, 1, 3, 3) if letter == "d" else (64, 64, 1, 1)
        window = {"group": 64, "pads": [1] * 4, "strides": [stride] * 2} if letter == "d" else {}
        weights = graph.dequantise(levels(*shape, dtype=np.int8), 0.002, np.int8(0))
        sums = graph.op("Conv", [graph.dequantise(y, 0.1, np.uint8(120)), weights], np.zeros(()), **window)
        y = graph.quantise(sums, 0.1, np.uint8(120))
    monkeypatch.setattr(band_choice, "saved_cycles", lambda layers: 0)
    apart = graph.run(y)
    monkeypatch.setattr(band_choice, "saved_cycles", len)
    model = graph.load(y, threads=3)
    (band,) = (step for step in model._runner.traced(list(graph.inputs.values()))[1] if step.flops)
    assert band.algorithm == "bands" and apart.std() > 10
    np.testing.assert_array_equal(model(*graph.inputs.values()), apart)


@pytest.mark.parametrize(
    ("cpu", "types", "product", "words"),
    [
        (NEON_DOT, SIGNED_BYTE_PRODUCTS, "sdot", 1),
        (AVX512_VNNI, BYTE_PRODUCTS, "vpdpbusd", 1),
        (AVX2, INT16_PRODUCTS, "vpmaddwd", 2),
    ],
    ids=["neon-dot", "avx512-vnni", "avx2"],
)
def test_a_word_takes_one_product_for_each_tap_and_whole_vectors_make_it(cpu, types, product, words):
    options = IntegerDepthwiseOptions(types, 3, 1, 1, words, RegisterTile(4, 2), cpu.vector_bytes, ragged=False)
    text = assembly(trace(cpu, depthwise, options))
    assert len(re.findall(rf"\t{product}\t", text)) == 4 * 2 * 3
    assert not re.search(r"\tvpinsrb\t|\.b\[\d+\]", text)
