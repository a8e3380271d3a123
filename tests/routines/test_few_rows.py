"""Attention and batched products with few queries read their keys and values in place."""

import numpy as np
import pytest

from tests.models import check, load, node, steps
from tests.reference import assert_close, random

SCORES = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2]), node("MatMul", "q kt", "s"), node("Add", "s mask", "t")]
MIXED = [node("Softmax", "t", "p"), node("MatMul", "p v")]


def heads(queries=2, keys=19, depth=10, channels=7):
    return {
        "q": random(2, 3, queries, depth) / 3,
        "k": random(2, 3, keys, depth, seed=1),
        "v": random(2, 3, keys, channels, seed=2),
        "mask": random(2, 1, queries, keys, seed=3),
    }


def naive(q, k, v, mask):
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v


def kernels(model, feeds):
    return [kernel for step in model._runner.traced(list(feeds.values()))[1] for kernel in step.kernels]


def test_ragged_keys_and_channels(target):
    model = load(SCORES + MIXED, heads())
    for sizes in [(2, 2, 2, 2), (3, 16, 16, 64), (3, 131, 35, 81), (2, 64, 64, 130)]:
        feeds = heads(*sizes)
        assert_close(model(*feeds.values()), naive(**feeds))
        assert kernels(model, feeds) == ["few_queries"]


@pytest.mark.parametrize("outputs", ["y", "y p"])
def test_the_bits_follow_neither_the_threads_nor_the_layout_of_the_keys(outputs):
    feeds = heads(3, 700, 37, 20)
    transposed = feeds | {"k": np.ascontiguousarray(feeds["k"].swapaxes(2, 3)).swapaxes(2, 3)}
    first, second = (load(SCORES + MIXED, feeds, outputs=outputs, threads=threads) for threads in (1, 7))
    assert_close(first.run(feeds)["y"], naive(**feeds))
    np.testing.assert_array_equal(first.run(feeds)["y"], second.run(transposed)["y"])
    assert len(kernels(first, feeds)) == len(kernels(second, transposed))


def test_products_whose_weights_are_read_elsewhere_pack_nothing():
    feeds = heads(1, 150, 20, 24)
    model = check(SCORES + MIXED, feeds, outputs="y p")
    assert kernels(model, feeds).count("few_rows") == 2
    assert not any("pack" in kernel or kernel == "matmul" for kernel in kernels(model, feeds))


@pytest.mark.parametrize("hiding", [-np.inf, np.finfo(np.float32).min])
def test_hidden_places_of_a_cache_are_not_read_unless_exact(hiding):
    feeds = heads(2, 200)
    is_hidden = np.arange(200) % 150 > 70
    feeds["mask"][..., is_hidden] = hiding
    expected = naive(**feeds)
    feeds["k"][:, :, is_hidden] = np.nan
    feeds["v"][:, :, is_hidden] = np.nan
    assert_close(load(SCORES + MIXED, feeds)(*feeds.values()), expected)
    assert np.isnan(load(SCORES + MIXED, feeds, exact=True)(*feeds.values())).all()


@pytest.mark.parametrize("faint", [-200, -1e4])
def test_a_value_that_no_mask_hides_is_read_even_if_its_weight_is_0(target, faint):
    feeds = heads(2, 150)
    feeds["mask"][..., 64:] = faint
    feeds["v"][0, 0, 70, 1] = np.nan
    feeds["v"][1, 2, 149, 6] = np.nan
    assert_close(load(SCORES + MIXED, feeds)(*feeds.values()), naive(**feeds))


def test_a_score_that_falls_on_both_sides_hides_no_key():
    nodes = [*SCORES[:2], node("Add", "s mask", "u"), node("Abs", "u", "size"), node("Neg", "size", "t"), *MIXED]
    check(nodes, heads())


def test_infinity_and_nan_in_visible_places_give_what_the_ops_give():
    feeds = heads(3, 100)
    feeds["mask"][0, 0, 0] = -np.inf
    feeds["mask"][0, 0, 1] = np.finfo(np.float32).min
    feeds["mask"][1, 0, 0, 98] = np.inf
    feeds["k"][1, 1, 5, 0] = np.nan
    feeds["v"][0, 2, 9, 3] = np.nan
    assert_close(load(SCORES + MIXED, feeds)(*feeds.values()), naive(**feeds))


def test_a_long_flat_sum_keeps_its_digits():
    feeds = {name: np.full_like(x[:1, :1], 0.7) for name, x in heads(1, 300_000, 2, 2).items()}
    np.testing.assert_allclose(load(SCORES + MIXED, feeds)(*feeds.values()), 0.7, rtol=2e-6)


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_heads_share_their_keys_in_place_and_a_growing_cache_is_copied_once(queries):
    shapes = {"q": (2, 24, queries, 8), "k": (2, 2, queries, 8), "v": (2, 2, queries, 8)}
    shapes |= {"pk": (2, 2, 50, 8), "pv": (2, 2, 50, 8)}
    feeds = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    model = check([node("Attention", "q k v _ pk pv", "y keys values")], feeds, outputs="y keys values", opset=23)
    # Many queries also transpose their mask.
    names = steps(model, *feeds.values(), reorders=queries < 40)
    assert [name for name in names if name in ("Concat", "Reshape", "Reorder")] == ["Concat", "Concat"]


def test_beams_share_the_keys_of_one_recording():
    feeds = heads()
    feeds |= {"k": feeds["k"][:1], "v": feeds["v"][:1]}
    check(SCORES + MIXED, feeds, threads=5)
