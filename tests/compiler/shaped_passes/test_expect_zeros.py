"""What a product expects of its input decides whether it can skip zeros, and which algorithm it takes."""

import numpy as np
import pytest

from tests.models import check, node
from tests.reference import random
from tilewright.convolution import band_choice
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.selector import select
from tilewright.jit import FLOAT32
from tilewright.jit.target import AVX512

LIMITS = {"zero": np.float32(0), "six": np.float32(6), "low": np.float32(-1)}
IMAGE = random(1, 128, 12, 12) - 1


def last_product(model, x):
    return [step for step in model.explain(x).steps if step.flops][-1]


def pointwise_after(*nodes):
    constants = LIMITS | {"w": random(128, 128, 1, 1), "gate": random(1, 128, 1, 1)}
    return check([*nodes, node("Conv", "t w")], {"x": IMAGE}, constants, exact=True)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Relu", "x", "t")],
        [node("Clip", "x zero six", "t")],
        [node("Relu", "x", "r"), node("Concat", "r r", "t", axis=2)],
        [node("Relu", "x", "r"), node("Sigmoid", "x", "s"), node("Mul", "r s", "t")],
        [node("Less", "x zero", "is_low"), node("Where", "is_low zero x", "t")],
    ],
    ids=["relu", "relu6", "concat", "gated", "unknown"],
)
def test_zeros_are_skipped_wherever_there_may_be_some(nodes):
    assert 0.6 < last_product(pointwise_after(*nodes), IMAGE).skipped < 0.87


@pytest.mark.parametrize(
    "nodes",
    [
        [node("LeakyRelu", "x", "t")],
        [node("Sigmoid", "x", "s"), node("Mul", "x s", "m"), node("Tanh", "m", "t")],
        [node("Conv", "x w", "c"), node("Sigmoid", "c", "s"), node("Mul", "c s", "t")],
        [node("Conv", "x w", "c"), node("Add", "c x", "t")],
    ],
    ids=["leaky", "tanh", "silu", "residual"],
)
def test_a_product_of_dense_data_is_compiled_without_skipping(nodes):
    assert last_product(pointwise_after(*nodes), IMAGE).tally is None


def test_a_matmul_skips_and_explain_says_how_much():
    x = np.maximum(random(100, 256) - 1, 0)
    model = check([node("MatMul", "x w")], {"x": x}, {"w": random(256, 256)})
    explanation = model.explain(x)
    share = explanation.steps[-1].skipped
    assert 0.6 < share < 0.87
    assert "skipped" in str(explanation) and f"{share:.0%}" in str(explanation)
    assert "skipped" not in str(model.explain(x + 1))


def test_a_band_skips_the_zeros_between_its_layers(target, monkeypatch):
    monkeypatch.setattr(band_choice, "saved_cycles", len)
    nodes = [node("Conv", "x d b", "c", group=128, pads=[1] * 4), node("Relu", "c", "t"), node("Conv", "t w")]
    constants = {"d": random(128, 1, 3, 3) / 3, "b": np.full(128, -1.5, np.float32), "w": random(128, 128, 1, 1)}
    x = random(1, 128, 16, 24)
    step = last_product(check(nodes, {"x": x}, constants), x)
    assert step.algorithm == "bands" and step.skipped > 0.6


def test_both_products_of_an_inverted_residual_skip(target, monkeypatch):
    monkeypatch.setattr(band_choice, "saved_cycles", len)
    nodes = [
        node("Conv", "x w", "wide"),
        node("Conv", "wide d b", "c", group=128, pads=[1] * 4),
        node("Relu", "c", "t"),
        node("Conv", "t w"),
    ]
    constants = {"d": random(128, 1, 3, 3) / 3, "b": np.full(128, -5, np.float32), "w": random(128, 128, 1, 1)}
    x = np.maximum(random(1, 128, 7, 61) - 1, 0)
    step = last_product(check(nodes, {"x": x}, constants, threads=2), x)
    assert step.algorithm == "bands" and step.skipped > 0.55


@pytest.mark.parametrize(("input_zeros", "transforms"), [(None, True), (0, True), (0.8, False)])
def test_enough_zeros_let_direct_sums_beat_a_transform(input_zeros, transforms):
    window = slide((56, 56), (3, 3), (2, 2), None, (1, 1), (1, 1))
    problem = Problem(FLOAT32, 1, 1, 128, 128, window, input_zeros=input_zeros)
    assert select(problem, AVX512).algorithm.transforms == transforms
