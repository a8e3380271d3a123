"""Reductions and softmax on every target."""

import itertools

import numpy as np
import pytest

from tests import reference
from tests.reference import assert_close, random
from tilewright.routines.elementwise import copy
from tilewright.routines.reduce import reduce, softmax


def reduced(execute, x, axes, function="add", mean=False):
    out = np.full([1 if axis in axes else size for axis, size in enumerate(x.shape)], np.nan, x.dtype)
    execute(lambda planner, x, out: copy(planner, reduce(planner, x, axes, function, mean=mean), out), x, out)
    return out


def test_a_mean_takes_any_axes_of_any_layout(execute):
    x = random(3, 70, 1, 5)
    for view in (x, x.T, x[:, ::-2], np.broadcast_to(x, (3, 70, 4, 5))):
        for axes in itertools.chain(*(itertools.combinations(range(4), count) for count in range(5))):
            assert_close(reduced(execute, view, axes, mean=True), view.mean(axes, np.float64, keepdims=True))


def test_a_maximum_sees_no_lane_past_the_end_and_passes_nan_on(execute):
    for size, axis in itertools.product(range(1, 35), (0, 1)):
        x = -np.abs(random(3, size))
        x[1, -1] = np.nan
        np.testing.assert_array_equal(reduced(execute, x, [axis], "maximum"), x.max(axis, keepdims=True))


def test_a_long_mean_keeps_its_accuracy(execute):
    x = random(200_000, 2) + np.float32(100)
    for axes in ((0,), (0, 1)):
        assert_close(reduced(execute, x, axes, mean=True), x.mean(axes, np.float64, keepdims=True))


@pytest.mark.parametrize("logarithm", [False, True])
def test_softmax_is_right_at_every_tail_size_and_far_from_zero(execute, logarithm):
    for size in [*range(1, 35), 1000]:
        x = random(4, size) + np.float32([[0], [1000], [-1000], [0]])
        x[3, -1], out = np.nan, np.zeros_like(x)
        execute(lambda planner, x, out: softmax(planner, x, out, logarithm=logarithm), x, out)
        assert_close(out, np.log(reference.softmax(x, 1)) if logarithm else reference.softmax(x, 1))
