"""A row that is cut into several calls gives the results of one that is not."""

import numpy as np
import pytest

from tests.models import check, node, plans_of
from tests.reference import random
from tilewright.routines import long_rows


@pytest.fixture(autouse=True)
def short_tasks(monkeypatch):
    monkeypatch.setattr(long_rows, "_MOST_TASK_CYCLES", 2_000)


def calls_of(kernel, model, feeds):
    plans = plans_of(model, *feeds.values())
    return sum(kernel in step.kernels for plan in plans for step in plan.template.call_steps)


@pytest.mark.parametrize("count", [0, 1, 20, 203])
def test_top_k(target, count):
    x = np.round(random(3, 203) * 20)
    x[0].sort()
    model = check([node("TopK", "x k", "y i")], {"x": x}, {"k": [count]}, "y i", tolerance=0, threads=2)
    assert count == 0 or calls_of("top_k", model, {"x": x}) > 1


@pytest.mark.parametrize("most", [0, 30, 2**63 - 1])
def test_suppression(target, most):
    corners = random(2, 203, 2) / 4
    feeds = {"boxes": np.concatenate([corners, corners + 0.2], axis=2), "scores": random(2, 3, 203)}
    limits = {"most": [most], "overlap": np.float32([0.3]), "least": np.float32([-1])}
    check([node("NonMaxSuppression", "boxes scores most overlap least")], feeds, limits, threads=2)
