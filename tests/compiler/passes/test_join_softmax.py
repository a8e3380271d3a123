"""A softmax that arrives in pieces becomes one op, and near misses stay as they are."""

import pytest

from tests.models import check, node, steps
from tests.reference import random

X = random(4, 4, 19) * 3
SOFTMAX, LOG_SOFTMAX = [node("Div", "e s")], [node("Log", "s", "l"), node("Sub", "d l")]


def is_joined(ending, largest=(1,), summed=(1,), outputs="y"):
    nodes = [node("ReduceMax", "x largest", "m"), node("Sub", "x m", "d"), node("Exp", "d", "e")]
    nodes += [node("ReduceSum", "e summed", "s"), *ending]
    model = check(nodes, {"x": X}, {"largest": largest, "summed": summed}, outputs)
    return len(steps(model, X)) == 1


@pytest.mark.parametrize("ending", [SOFTMAX, LOG_SOFTMAX])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_it_is_joined_along_any_axis(ending, axis):
    assert is_joined(ending, [axis], [axis])


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        (SOFTMAX, {"largest": [0]}),
        (SOFTMAX, {"largest": [0, 2], "summed": [0, 2]}),
        (SOFTMAX, {"outputs": "y e"}),
        ([node("Div", "d s")], {}),
        ([node("Sub", "d s")], {}),
        ([node("Log", "s", "l"), node("Sub", "x l")], {}),
    ],
)
def test_a_near_miss_or_a_shared_inner_tensor_is_left_alone(ending, options):
    assert not is_joined(ending, **options)
