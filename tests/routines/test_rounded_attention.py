"""Attention under precision="fast": its error, and the data that it leaves to float32."""

import numpy as np
import pytest

from tests.models import load, node
from tests.reference import assert_close, random
from tilewright.routines import rounded_attention

PROMISE = 2e-3
SOFTMAX = [
    node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
    node("MatMul", "q kt", "s"),
    node("Add", "s mask", "t"),
    node("Softmax", "t", "p"),
]
ATTENTION = [*SOFTMAX, node("MatMul", "p v")]


@pytest.fixture
def rounding_always_wins(monkeypatch):
    monkeypatch.setattr(rounded_attention, "WORTH_ROUNDING", 0)


def heads(queries=90, keys=250, depth=17, channels=19):
    return {
        "q": random(1, 2, queries, depth) / np.float32(depth**0.5),
        "k": random(1, 2, keys, depth, seed=1),
        "v": random(1, 2, keys, channels, seed=2),
        "mask": random(1, 1, queries, keys, seed=3),
    }


def naive(q, k, v, mask, gate=1):
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) * gate @ v


def run(model, feeds):
    """The result, and whether the attention multiplied int16."""
    steps = model._runner.traced(list(feeds.values()), {})[1]
    (step,) = [step for step in steps if step.algorithm == "attention"]
    return model(*feeds.values()), step.precision == "int16"


def fast(feeds, nodes=ATTENTION, **options):
    return run(load(nodes, feeds, precision="fast", **options), feeds)


def test_ragged_panels_blocks_and_channels_keep_the_promise(target, rounding_always_wins):
    model = load(ATTENTION, heads(), precision="fast")
    for sizes in [(90, 2, 1, 1), (91, 241, 17, 33), (95, 120, 32, 8), (93, 123, 6, 16)]:
        feeds = heads(*sizes)
        result, is_rounded = run(model, feeds)
        assert is_rounded
        assert_close(result, naive(**feeds), PROMISE / 4)


@pytest.mark.parametrize("sharpness", [0, 1, 30])
def test_no_sum_overflows_on_values_of_one_sign_and_size(sharpness, rounding_always_wins):
    feeds = heads()
    feeds["q"] *= sharpness
    feeds["mask"] *= sharpness
    feeds["v"] = np.ones_like(feeds["v"])
    assert_close(fast(feeds)[0], naive(**feeds), PROMISE)


def test_masked_keys_of_any_size_take_no_digits(rounding_always_wins):
    feeds = heads()
    feeds["mask"][..., ::3] = -np.inf
    feeds["k"][:, :, ::3] *= 1e12
    feeds["v"][:, :, ::3] *= 1e12
    result, is_rounded = fast(feeds)
    assert is_rounded
    assert_close(result, naive(**feeds), PROMISE / 4)


def test_channels_of_very_different_scales_keep_their_digits(rounding_always_wins):
    feeds = heads()
    feeds["v"] = feeds["v"] * np.logspace(-6, 6, 19, dtype=np.float32)
    result, expected = fast(feeds)[0], naive(**feeds)
    for channel in range(19):
        assert_close(result[..., channel], expected[..., channel], PROMISE)


def test_weights_may_be_scaled_by_large_and_negative_numbers(rounding_always_wins):
    feeds = heads() | {"gate": random(1, 1, 90, 250, seed=4) * 1000}
    result, is_rounded = fast(feeds, [*SOFTMAX, node("Mul", "p gate", "gated"), node("MatMul", "gated v")])
    assert is_rounded
    assert_close(result, naive(**feeds), PROMISE)


def test_a_query_with_every_key_masked_is_nan_alone(rounding_always_wins):
    feeds = heads()
    feeds["mask"][:, :, 5] = -np.inf
    feeds["mask"][:, :, 6, :200] = -np.inf
    with np.errstate(invalid="ignore"):
        assert_close(fast(feeds)[0], naive(**feeds), PROMISE)


@pytest.mark.parametrize(
    ("name", "factor"),
    [("q", np.nan), ("k", np.nan), ("v", np.inf), ("mask", np.nan), ("v", 1e30), ("v", 1e-30), ("k", 1e-30)],
)
def test_values_out_of_range_are_multiplied_in_float32(name, factor, rounding_always_wins):
    feeds = heads()
    feeds[name][0, 0, 7] *= np.float32(factor)
    result, is_rounded = fast(feeds)
    assert not is_rounded
    np.testing.assert_array_equal(result, load(ATTENTION, feeds)(*feeds.values()))


def test_the_bits_do_not_follow_the_threads(rounding_always_wins):
    feeds = heads(300, 500)
    np.testing.assert_array_equal(*(fast(feeds, threads=threads)[0] for threads in (1, 3)))


def test_only_fast_rounds_and_only_for_many_queries(target):
    feeds = heads(200, 200, 64, 64)
    assert not run(load(ATTENTION, feeds), feeds)[1]
    assert fast(feeds)[1] == (target.name not in ("avx512", "neon", "neon-dot"))
    assert not fast(heads(2, 200, 64, 64))[1]
