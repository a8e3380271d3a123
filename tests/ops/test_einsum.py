"""Einsum against NumPy's in float64."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import load, node, run
from tests.reference import assert_close, random


def einsum(equation, count):
    return [node("Einsum", " ".join("abcd"[:count]), equation=equation)]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 8), (2, 3, 7, 8)]),
        ("bqc,bchw->bqhw", [(1, 5, 8), (1, 8, 4, 6)]),
        ("bmchw,bnmc->bmhwn", [(2, 3, 4, 5, 6), (2, 7, 3, 4)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("ij,jk->ki", [(3, 1), (4, 5)]),
        ("iij,jk,kl,l->i", [(3, 3, 4), (4, 5), (5, 6), (6,)]),
        ("ab,cb,b->ca", [(3, 4), (5, 4), (4,)]),
        ("ij,j->i", [(3, 4), (4,)]),
        ("ij,ji->", [(3, 4), (4, 3)]),
        ("i,j", [(3,), (4,)]),
        (",->", [(), ()]),
        ("bA", [(3, 4)]),
        ("ii", [(3, 3)]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
    ],
)
@pytest.mark.parametrize("constants", ["", "a", "abcd"])
def test_equations(equation, shapes, constants):
    arrays = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(zip("abcd", shapes))}
    expected = np.einsum(equation, *(x.astype(np.float64) for x in arrays.values()))
    weights = {name: arrays.pop(name) for name in constants if name in arrays}
    assert_close(run(einsum(equation, len(shapes)), arrays, weights), expected)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", [(3, 1), (4, 5)]),
        ("ij,jk->ki", [(3, 4), (1, 5)]),
        ("bji,bkj->bik", [(2, 1, 3), (2, 5, 4)]),
        ("...ij,...kj->...ik", [(2, 3, 4), (5, 1)]),
        ("ij,jk->ik", [(3, 1), (0, 5)]),
    ],
)
@pytest.mark.parametrize("constants", ["", "b"])
def test_a_summed_axis_broadcasts_in_a_model_with_a_softmax(equation, shapes, constants):
    arrays = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(zip("ab", shapes))}
    powers = np.exp(np.einsum(equation, *(x.astype(np.float64) for x in arrays.values())))
    nodes = [node("Einsum", "a b", "scores", equation=equation), node("Softmax", "scores")]
    weights = {name: arrays.pop(name) for name in constants}
    assert_close(run(nodes, arrays, weights), powers / powers.sum(axis=-1, keepdims=True))


@pytest.mark.parametrize("shapes", [[(6, 1), (7, 4), (7, 5)], [(6, 4), (7, 1), (7, 5)], [(6, 4), (7, 4), (1, 5)]])
def test_attention_whose_summed_axis_broadcasts(shapes):
    arrays = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(zip("qkv", shapes))}
    nodes = [node("Einsum", "q k", "s", equation="id,jd->ij"), node("Softmax", "s", "p")]
    nodes.append(node("Einsum", "p v", equation="ij,jd->id"))
    q, k, v = (x.astype(np.float64) for x in arrays.values())
    powers = np.exp(np.einsum("id,jd->ij", q, k))
    assert_close(run(nodes, arrays), np.einsum("ij,jd->id", powers / powers.sum(axis=-1, keepdims=True), v))


@pytest.mark.parametrize("equation", ["b...ij,b...jk->b...ik", "...bij,...bjk->...bik", "b...ij,b...kj->b...ik"])
@pytest.mark.parametrize("shapes", [[(2, 3, 4), (2, 2, 4, 4)], [(2, 2, 3, 4), (2, 4, 4)]])
def test_ellipses_of_different_ranks_are_aligned_in_a_model_with_a_softmax(equation, shapes):
    a, b = (random(*shape, seed=seed) for seed, shape in enumerate(shapes))
    powers = np.exp(np.einsum(equation, a.astype(np.float64), b))
    nodes = [node("Einsum", "a b", "scores", equation=equation), node("Softmax", "scores")]
    assert_close(run(nodes, {"a": a, "b": b}), powers / powers.sum(axis=-1, keepdims=True))


def test_a_wrong_rank_is_refused_in_a_model_with_a_softmax():
    nodes = [node("Einsum", "a b", "scores", equation="ij,jk->ik"), node("Softmax", "scores")]
    with pytest.raises(tw.InvalidArgumentError, match="does not fit inputs of the ranks"):
        run(nodes, {"a": random(2, 3, 4), "b": random(4, 5)})


def test_a_chain_is_multiplied_in_the_cheap_order():
    inputs = {"a": random(60, 2), "b": random(2, 60), "c": random(60, 2, seed=1)}
    model = load(einsum("ij,jk,kl->il", 3), inputs)
    assert sum(step.flops for step in model.explain(*inputs.values()).steps) == 2 * (2 * 60 * 2 * 2)


def test_the_layout_of_an_input_does_not_change_the_bits():
    x = random(40, 50)
    model = load(einsum("ij->", 1), {"a": x})
    assert model(x) == model(np.asfortranarray(x))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("i.j,jk", "is not an equation"),
        ("ij,jk->iq", "one that no input has"),
        ("ij,jk->ii", "repeats a letter"),
        ("ij", "does not fit inputs of the ranks"),
        ("i,jk", "does not fit inputs of the ranks"),
        ("ij,jk", "give j two sizes"),
        ("ii,jk", "give i two sizes"),
    ],
)
def test_errors_name_the_cause(equation, message):
    with pytest.raises(tw.InvalidArgumentError, match=f"Einsum 'y'.*{message}"):
        run(einsum(equation, 2), {"a": random(2, 3), "b": random(2, 3)})
