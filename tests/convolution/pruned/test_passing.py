"""Zeros are looked for in a model's weights, and not in the values that each new size brings."""

import numpy as np

from tests.models import check, node
from tests.reference import random


def test_a_value_made_while_planning_is_multiplied_densely():
    nodes = [
        node("Shape", "x", "rows", start=0, end=1),
        node("Concat", "zero rows zero zero", "pads", axis=0),
        node("Pad", "w pads", "padded"),
        node("MatMul", "x padded"),
    ]
    x = random(200, 64)
    model = check(nodes, {"x": x}, {"w": random(64, 2), "zero": np.array([0])})
    assert "pruned" not in [step.algorithm for step in model._runner.traced([x])[1]]
