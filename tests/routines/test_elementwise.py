"""Copies and formulas between layouts."""

import itertools

import numpy as np
import pytest

from tests.reference import random
from tilewright.kernels.elementwise.formula import Formula
from tilewright.routines.elementwise import apply, copy


def laid_out(x, order):
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def assert_copies(execute, x, order):
    """The result lies between two guard planes, which must stay as they are."""
    guarded = np.ones((3, *(x.shape[axis] for axis in order)), x.dtype)
    out = guarded[1].transpose(np.argsort(order))
    execute(copy, x, out)
    np.testing.assert_array_equal(out, x)
    assert (guarded[::2] == 1).all()


def test_every_layout_is_copied_to_every_other(execute):
    x = random(2, 5, 19, 6)
    for source, destination in itertools.product(itertools.permutations(range(4)), repeat=2):
        assert_copies(execute, laid_out(x, source), destination)


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 17, 65])
def test_planes_and_pixels_are_exchanged_at_every_tail_size(execute, channels):
    for pixels in [*range(1, 35), 1030, 20_000]:
        x = random(2, channels, pixels)
        assert_copies(execute, x, (0, 2, 1))
        assert_copies(execute, laid_out(x, (0, 2, 1)), (0, 1, 2))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.float64])
def test_every_element_size_is_copied(execute, dtype):
    for channels in (3, 19):
        x = np.random.default_rng(0).integers(0, 2 if dtype is bool else 200, (2, channels, 37)).astype(dtype)
        assert_copies(execute, x, (0, 1, 2))
        assert_copies(execute, x, (0, 2, 1))
        assert_copies(execute, laid_out(x, (0, 2, 1)), (0, 1, 2))


def test_reversed_stepped_and_broadcast_arrays_are_copied(execute):
    x = random(4, 6, 38)
    for view in (x[:, ::-1], x[..., ::-1], x[::2, ::3, ::2], np.broadcast_to(x[:, :1, :1], x.shape), x[:0]):
        for order in ((0, 1, 2), (0, 2, 1)):
            assert_copies(execute, view, order)


def test_a_formula_broadcasts_operands_of_any_layout(execute):
    x = random(3, 5, 21)
    for y in (random(), random(5, 1), random(21), random(3, 1, 42)[..., ::2], np.asfortranarray(x)):
        out = np.full_like(x, np.nan)
        execute(lambda planner, x, y, out: apply(planner, Formula.of("add", 2), [x, y], out), x, y, out)
        np.testing.assert_array_equal(out, x + y)
