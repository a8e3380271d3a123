"""Attention becomes one step however it is spelled, and gives what its ops give one by one."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.models import check, load, node, steps
from tests.reference import assert_close, random
from tilewright.compiler import shaped_passes
from tilewright.compiler.shaped_passes.join_attention import join_attention

NUMBERS = {"zero": 0, "scale": 0.3, "two": 2, "minus_infinity": -np.inf}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
SCORES = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2]), node("MatMul", "q kt", "s")]
MASKED = [*SCORES, node("Mul", "s scale", "scaled"), node("Add", "scaled mask", "t"), node("Softmax", "t", "p")]
MIXED = [node("MatMul", "p v")]
OF_U = [node("Softmax", "u", "p"), *MIXED]
GUARDED = [node("IsNaN", "p", "bad"), node("Where", "bad zero p", "safe"), node("MatMul", "safe v")]


def heads(queries=21, keys=19, depth=10, channels=7):
    return {
        "q": random(2, 3, queries, depth),
        "k": random(2, 3, keys, depth, seed=1),
        "v": random(2, 3, keys, channels),
    }


def naive(q, k, v, mask):
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * np.float32(0.3) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def attention_steps(model, feeds):
    return [step for step in steps(model, *feeds.values()) if "SoftMax" in step and step.count("MatMul") == 2]


@pytest.fixture
def unfused(monkeypatch):
    def run(nodes, feeds):
        with monkeypatch.context() as patch:
            patch.setattr(shaped_passes, "PASSES", [x for x in shaped_passes.PASSES if x is not join_attention])
            return load(nodes, feeds, CONSTANTS)(*feeds.values())

    return run


def test_ragged_panels_blocks_and_channels(target):
    # Each has enough queries for the same tile, so that one kernel serves them.
    sizes = [(90, 1, 1, 1), (91, 700, 17, 33), (95, 37, 32, 8)]
    model = load(MASKED + MIXED, heads() | {"mask": random(1, 1, 1, 1)}, CONSTANTS)
    for queries, keys, depth, channels in sizes:
        feeds = heads(queries, keys, depth, channels) | {"mask": random(2, 1, queries, keys) * 3}
        assert_close(model(*feeds.values()), naive(**feeds))
        assert len(attention_steps(model, feeds)) == 1


@pytest.mark.parametrize("size", [1e-30, 1e36, 2e38])
def test_values_of_any_size_do_not_overflow_their_weighted_mean(size):
    feeds = heads(90, 1000) | {"mask": random(2, 1, 90, 1000) / 10}
    feeds["q"] = feeds["q"] / 10
    feeds["v"] = (1 + np.tanh(feeds["v"]) / 2) * np.float32(size)
    model = load(MASKED + MIXED, feeds, CONSTANTS)
    np.testing.assert_allclose(model(*feeds.values()), naive(**feeds), rtol=1e-5)
    assert len(attention_steps(model, feeds)) == 1


def test_the_scores_take_no_memory_and_the_bits_do_not_follow_the_threads():
    feeds = heads(600, 500, 8, 8) | {"mask": random(2, 1, 1, 500)}
    models = [load(MASKED + MIXED, feeds, CONSTANTS, threads=threads) for threads in (1, 3)]
    results = [model(*feeds.values()) for model in models]
    assert_close(results[0], naive(**feeds))
    np.testing.assert_array_equal(*results)
    reported = models[0]._runner.traced(list(feeds.values()), {})[1]
    assert 0 < sum(step.bytes_moved for step in reported) < 600 * 500 * 4


def test_onnx_s_own_op_writes_no_mask_where_it_is_given_none():
    feeds = {name: random(1, 2, 600, 8, seed=seed) for seed, name in enumerate("qkv")}
    model = check([node("Attention", "q k v")], feeds, opset=23)
    reported = model._runner.traced(list(feeds.values()), {})[1]
    assert 0 < sum(step.bytes_moved for step in reported) < 600 * 600


SPELLINGS = {
    "scaled queries and keys": [
        SCORES[0],
        node("Mul", "q scale", "qs"),
        node("Div", "kt two", "ks"),
        node("MatMul", "qs ks", "s"),
        node("Softmax", "s", "p"),
        *GUARDED,
    ],
    "a boolean mask and a cap": [
        *SCORES,
        node("Tanh", "s", "capped"),
        node("Less", "mask two", "seen"),
        node("Where", "seen capped minus_infinity", "t"),
        node("Softmax", "t", "p"),
        node("Cast", "p", "same", to=TensorProto.FLOAT),
        node("Mul", "mask same", "dropped"),
        node("MatMul", "dropped v"),
    ],
    "heads folded into the batch": [
        *SCORES,
        node("Add", "s mask", "t"),
        node("Shape", "t", "matrix", start=2),
        node("Concat", "any matrix", "shape", axis=0),
        node("Reshape", "t shape", "flat"),
        node("Softmax", "flat", "p"),
        node("Reshape", "v values_shape", "flat_v"),
        node("MatMul", "p flat_v"),
    ],
    "channels first": [
        *SCORES,
        node("Softmax", "s", "p"),
        node("Transpose", "p", "pt", perm=[0, 1, 3, 2]),
        node("Transpose", "v", "vt", perm=[0, 1, 3, 2]),
        node("MatMul", "vt pt"),
    ],
    "keys first": [
        node("com.microsoft.FusedMatMul", "k q", "s", transB=1, alpha=0.5),
        node("Softmax", "s", "p", axis=2),
        node("com.microsoft.FusedMatMul", "p v", transA=1),
    ],
    "einsum": [
        node("Einsum", "q k", "s", equation="bhid,bhjd->bhij"),
        node("Softmax", "s", "p"),
        node("Einsum", "p v", equation="...ij,...jd->...id"),
    ],
    "einsum over tokens first": [
        node("Transpose", "v", "vt", perm=[0, 2, 1, 3]),
        node("Einsum", "k q", "s", equation="bhjd,bhid->bhij"),
        node("Softmax", "s", "p"),
        node("Einsum", "vt p", equation="bjhd,bhij->bhid"),
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_step(spelling):
    feeds = heads() | {"mask": random(2, 1, 21, 19)}
    model = check(SPELLINGS[spelling], feeds, CONSTANTS | {"any": [-1], "values_shape": [6, 19, 7]})
    assert len(steps(model, *feeds.values())) == 1


def test_onnx_s_own_op_is_joined_with_shared_keys_and_a_causal_mask():
    feeds = {"q": random(2, 4, 19, 8), "k": random(2, 1, 19, 8), "v": random(2, 1, 19, 8, seed=1)}
    model = check([node("Attention", "q k v", is_causal=1)], feeds, opset=23)
    assert len(attention_steps(model, feeds)) == 1


def test_joining_the_heads_needs_no_copy():
    nodes = [node("com.microsoft.MultiHeadAttention", "q q q", "a", num_heads=2), node("MatMul", "a w")]
    feeds = {"q": random(2, 21, 20)}
    model = check(nodes, feeds, {"w": random(20, 20)})
    assert len(steps(model, *feeds.values(), reorders=True)) == 2


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        (MASKED + MIXED, "y p"),
        (MASKED + MIXED, "y scaled"),
        ([*MASKED, node("Add", "p scale", "more"), node("MatMul", "more v")], "y"),
        ([*MASKED, node("Less", "p scale", "low"), node("Where", "low zero p", "w"), node("MatMul", "w v")], "y"),
        ([*MASKED, node("Where", "never scale p", "w"), node("MatMul", "w v")], "y"),
        ([*SCORES, node("Softmax", "s", "p", axis=2), *MIXED], "y"),
        ([*SCORES, node("Softmax", "s", "p", axis=1), *MIXED], "y"),
        ([*SCORES, node("Transpose", "s", "t", perm=[0, 2, 1, 3]), node("Reshape", "t same", "u"), *OF_U], "y"),
        ([*SCORES, node("Softmax", "s", "p"), node("MatMul", "p p")], "y"),
    ],
)
def test_a_near_miss_runs_op_by_op(nodes, outputs):
    feeds = heads(19) | {"mask": random(2, 1, 19, 19)}
    constants = CONSTANTS | {"never": np.eye(19, dtype=bool), "same": [2, 3, 19, 19]}
    assert not attention_steps(check(nodes, feeds, constants, outputs), feeds)


ROWS_ZEROED = [node("Less", "mask minus_one", "gone"), node("Where", "gone zero p", "safe"), node("MatMul", "safe v")]


@pytest.mark.parametrize("ending", [MIXED, GUARDED, ROWS_ZEROED], ids=["plain", "guarded", "zeroed"])
def test_infinity_and_nan_give_what_the_ops_give_one_by_one(unfused, ending):
    feeds = heads(keys=700) | {"mask": np.zeros((2, 1, 21, 700), np.float32)}
    rows = feeds["mask"][0, 0]
    rows[0], rows[1, :650], rows[2, 5:], rows[3] = -np.inf, -np.inf, -np.inf, np.finfo(np.float32).min
    rows[4, 3], rows[5, 690], rows[6, 3], rows[7, 690] = np.nan, np.nan, np.inf, np.inf
    rows[8, :350], rows[8, 350:] = -np.inf, np.nan
    feeds["q"][1, 0, 4, 2], feeds["k"][1, 1, 600, 0], feeds["v"][0, 2, 9, 3] = np.nan, np.nan, np.nan
    nodes = [node("Constant", "", "minus_one", value_float=-1.0), *MASKED, *ending]
    model = load(nodes, feeds, CONSTANTS)
    expected = unfused(nodes, feeds)
    assert attention_steps(model, feeds) and 0 < np.isnan(expected).mean() < 0.5
    assert_close(model(*feeds.values()), expected)


def test_a_narrow_last_panel_of_queries_gets_its_own_part_of_the_mask(target):
    feeds = heads(49, 21, 16, 16) | {"mask": random(2, 1, 49, 21) * 3}
    assert_close(load(MASKED + MIXED, feeds, CONSTANTS, fixed=True)(*feeds.values()), naive(**feeds))
