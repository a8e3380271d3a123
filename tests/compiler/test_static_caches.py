"""A decoder whose layers update one static cache, at an offset that the caller gives."""

import numpy as np
import pytest

from tests.models import check, node, plans_of
from tests.reference import random

UPDATES = {"u": random(1, 4, 6, seed=1), "v": random(1, 4, 6, seed=2), "w": random(1, 4, 6, seed=3)}
ROWS = {"first": [[0]], "second": [[1]], "third": [[2]], "zero": [0], "one": [1]}
CHAIN = [node("ScatterND", "x first u", "a"), node("ScatterND", "a second v", "b"), node("ScatterND", "b third w")]


def test_a_chain_of_scatters_copies_the_cache_once():
    feeds = {"x": random(3, 4, 6), **UPDATES}
    model = check(CHAIN, feeds, ROWS)
    kernels = [kernel for step in model._runner.traced(list(feeds.values()))[1] for kernel in step.kernels]
    assert kernels == ["elementwise", *["scatter_rows"] * 3]


@pytest.mark.parametrize(
    "later",
    [
        [node("Add", "a y", "z")],
        [node("Gather", "a one", "row"), node("Neg", "row", "n"), *CHAIN[1:], node("Add", "n y", "z")],
        [node("Gather", "a zero", "row"), node("ScatterND", "a second row", "z")],
        [node("Identity", "a", "z")],
    ],
    ids=["whole", "view", "updates", "output"],
)
def test_a_cache_that_is_read_later_is_not_overwritten(later):
    rest = [] if CHAIN[1] in later else CHAIN[1:]
    check([CHAIN[0], *rest, *later], {"x": random(3, 4, 6), **UPDATES}, ROWS, "y z")


def test_a_reordered_copy_is_not_shared_across_an_update():
    def turned(x, name):
        return [node("Gather", f"{x} one", f"{name}_row"), node("Transpose", f"{name}_row", name, perm=[0, 2, 1])]

    nodes = [CHAIN[0], *turned("a", "p"), node("ScatterND", "other first p", "z"), CHAIN[1]]
    nodes += [*turned("b", "q"), node("ScatterND", "other first q", "y")]
    check(nodes, {"x": random(3, 4, 6), "other": random(2, 6, 4), **UPDATES}, ROWS, "y z")


def test_a_size_that_is_a_small_input_plus_a_shape_needs_no_cut():
    nodes = [node("Shape", "tokens", "count"), node("Add", "offset count", "stop"), node("Slice", "x offset stop", "s")]
    feeds = {"x": random(20), "tokens": random(3), "offset": np.array([5])}
    model = check([*nodes, node("Add", "s tokens")], feeds, fixed=True)
    assert len(plans_of(model, *feeds.values())) == 1


@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "transB": 1}])
def test_a_table_times_a_few_columns_is_a_product_with_weights(attributes):
    table, x = random(70, 9), random(9, 2)
    constants = {"table": table.T.copy() if attributes else table, "bias": random(70, 1)}
    check([node("Gemm", "table x bias", **attributes)], {"x": x.T if attributes else x}, constants)
    check([node("MatMul", "table x", "p"), node("Relu", "p")], {"x": random(5, 9, 3)}, {"table": table})
