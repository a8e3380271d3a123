"""Chains of pointwise and depthwise layers run in bands once their maps outgrow the cache."""

from dataclasses import replace

import numpy as np
import pytest

from tests.models import check, check_each, node
from tests.reference import random
from tilewright.convolution import band_choice, bands


@pytest.fixture(autouse=True)
def tiny_cache(monkeypatch):
    """Small maps then take the paths of large ones: several strips, and several blocks."""
    monkeypatch.setattr(band_choice, "saved_cycles", len)
    run = bands._expanding

    def with_small_l2(planner, *arguments):
        target, planner.target = planner.target, replace(planner.target, l2_bytes=1)
        run(planner, *arguments)
        planner.target = target

    monkeypatch.setattr(bands, "_expanding", with_small_l2)


def run_chain(form, size, threads=1, taps=3, **window):
    x, nodes, weights, channels = random(2, 5, *size), [], {}, 5
    for number, letter in enumerate(form):
        source = f"t{number - 1}" if number else "x"
        shape = (channels, 1, taps, taps) if letter == "d" else (11 + number, channels, 1, 1)
        weights |= {f"w{number}": random(*shape), f"b{number}": random(shape[0])}
        attributes = {"group": channels, **window} if letter == "d" else {}
        nodes += [node("Conv", f"{source} w{number} b{number}", f"c{number}", **attributes)]
        nodes += [node("Relu", f"c{number}", f"t{number}")]
        channels = shape[0]
    model = check(nodes, {"x": x}, weights, f"t{len(form) - 1}", threads=threads)
    assert [step.algorithm for step in model._runner.traced([x])[1] if step.algorithm != "reorder"] == ["bands"]
    return model(x)


@pytest.mark.parametrize("form", ["pp", "dp", "pd", "pdp"])
def test_every_form_is_one_kernel(target, form):
    run_chain(form, (9, 107), pads=[1, 1, 1, 1])


@pytest.mark.parametrize(
    "window",
    [
        {"strides": [2, 2], "pads": [0, 0, 1, 1]},
        {"strides": [5, 1], "pads": [4, 60, 7, 60]},
        {"dilations": [3, 2], "pads": [2, 3, 2, 3]},
        {"taps": 5, "strides": [1, 2]},
    ],
)
def test_any_window_gives_the_same_bits_on_any_threads(window, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    np.testing.assert_array_equal(*(run_chain("pdp", (23, 211), threads, **window) for threads in (1, 5)))


@pytest.mark.parametrize("last", [[], [node("Conv", "v b", "w")]], ids=["pd", "pdp"])
@pytest.mark.parametrize(
    "residual",
    [node("MaxPool", "x", "r", kernel_shape=[3, 3], pads=[1] * 4), node("Softmax", "x", "r")],
    ids=["channels-last", "reordered"],
)
def test_a_residual_that_the_first_layer_reads_too_is_not_overwritten(residual, last):
    nodes = [
        residual,
        node("Conv", "x a", "t"),
        node("Add", "t r", "u"),
        node("Conv", "u d", "v", group=8, pads=[1] * 4),
        *last,
        node("Add", "w r" if last else "v r", "z"),
        node("MaxPool", "z", kernel_shape=[2, 2]),
    ]
    x, weights = random(1, 8, 9, 107), {"a": random(8, 8, 1, 1), "d": random(8, 1, 3, 3), "b": random(8, 8, 1, 1)}
    model = check(nodes, {"x": x}, weights, threads=1)
    assert "bands" in [step.algorithm for step in model._runner.traced([x])[1]]


@pytest.mark.parametrize("fed", ["a", "gate"])
def test_a_band_whose_first_layer_needs_its_operands_prepared_in_each_run(fed):
    nodes = [
        node("Conv", "x a", "t"),
        node("Mul", "t gate", "u"),
        node("Conv", "u d", "v", group=8, pads=[1] * 4),
        node("Conv", "v b"),
    ]
    arrays = {"a": random(8, 8, 1, 1), "d": random(8, 1, 3, 3), "b": random(8, 8, 1, 1)}
    arrays["gate"] = random(1, 8, 9, 11) if fed == "gate" else random(8, 1, 1)
    inputs = {"x": random(1, 8, 9, 11, seed=1), fed: arrays.pop(fed)}
    model = check(nodes, inputs, arrays)
    assert "bands" in [step.algorithm for step in model._runner.traced(list(inputs.values()))[1]]


def test_a_strided_layer_is_no_matrix_even_if_its_axis_is_usually_one_pixel():
    nodes = [
        node("MaxPool", "x", "p", kernel_shape=[4, 1], strides=[4, 1]),
        node("Conv", "p a", "t", strides=[2, 1]),
        node("Conv", "t b"),
    ]
    cases = [{"x": random(2, 5, height, 9)} for height in range(4, 13)]
    check_each(nodes, cases, {"a": random(11, 5, 1, 1), "b": random(12, 11, 1, 1)})
