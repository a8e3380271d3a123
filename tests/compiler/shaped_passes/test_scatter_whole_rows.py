"""An assignment to a slice, as PyTorch's TorchScript exporter writes it, updates whole rows where it can."""

import numpy as np
import pytest

from tests.models import check, check_each, node
from tests.reference import random

SHAPE = (3, 9, 2, 20)


def assignment(reduction="none"):
    """x[i0, i1, i2, i3] = u, for indices that broadcast to the shape of u."""
    nodes = [node("Shape", "u", "grid")]
    for axis in range(4):
        nodes += [node("Expand", f"i{axis} grid", f"e{axis}"), node("Unsqueeze", f"e{axis} last", f"p{axis}")]
    return [*nodes, node("Concat", "p0 p1 p2 p3", "i", axis=-1), node("ScatterND", "x i u", reduction=reduction)]


def operands(places, channels=range(20), heads=(0, 1)):
    """The inputs and the constants. Only the places are not known."""
    layer, places, heads, channels = np.ix_([1], places, heads, channels)
    feeds = {"x": random(*SHAPE), "u": random(1, places.size, heads.size, channels.size), "i1": places}
    return feeds, {"i0": layer, "i2": heads, "i3": channels.ravel(), "last": [-1]}


def index_shape(model, feeds):
    (concat,) = [step for step in model.explain(feeds).steps if "Concat" in step.ops]
    return concat.shape


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({}, (1, 3, 2)),
        ({"heads": [1, 0]}, (1, 3, 2, 3)),
        ({"channels": range(19)}, (1, 3, 2, 19, 4)),
        ({"channels": [0, *range(19)]}, (1, 3, 2, 20, 4)),
    ],
    ids=["whole", "heads reordered", "short", "repeated"],
)
def test_only_axes_that_are_covered_in_order_lose_their_indices(changes, shape, reduction):
    feeds, constants = operands([4, -1, 4], **changes)
    assert index_shape(check(assignment(reduction), feeds, constants, fixed=True), feeds) == shape


@pytest.mark.parametrize("is_known", [False, True])
def test_a_place_that_changes_along_a_row_keeps_all_indices(is_known):
    feeds, constants = operands([4, 5])
    feeds["i1"] = feeds["i1"] + np.arange(20) % 2 * 2
    if is_known:
        constants["i1"] = feeds.pop("i1")
        feeds["i0"] = constants.pop("i0")
    assert index_shape(check(assignment(), feeds, constants, fixed=True), feeds) == (1, 2, 2, 20, 4)


def test_open_sizes():
    cases = [operands(range(count))[0] for count in (1, 3, 7, 9)]
    check_each(assignment(), cases, operands([0])[1])
