"""A plan's arrays take the same views as NumPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_array_equal

from tilewright.runtime.array import Array

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@st.composite
def views(draw):
    """An array after some slices, transposes and broadcasts, and NumPy's after the same."""
    shape = draw(array_shapes(min_dims=1, max_dims=4, max_side=6))
    expected = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    array = Array.of(expected)
    for change in draw(st.lists(st.sampled_from(["slice", "transpose", "broadcast"]), max_size=3)):
        if change == "slice":
            axis = draw(st.integers(0, array.rank - 1))
            part = draw(st.slices(array.shape[axis]))
            array = array.sliced(axis, *part.indices(array.shape[axis]))
            expected = expected[(slice(None),) * axis + (part,)]
        elif change == "transpose":
            order = draw(st.permutations(range(array.rank)))
            array, expected = array.transposed(order), expected.transpose(order)
        else:
            shape = (2, *(3 if size == 1 else size for size in array.shape))
            array, expected = array.broadcast(shape), np.broadcast_to(expected, shape)
    return array, expected


@seeded
@given(views())
def test_views_hold_the_same_elements_as_numpys(pair):
    array, expected = pair
    assert_array_equal(array.numpy(), expected, strict=True)
    assert array.is_dense() == expected.flags.c_contiguous


@seeded
@given(views())
def test_the_extent_spans_exactly_the_elements(pair):
    array, expected = pair
    # Each element holds its own position in memory.
    places = 4 * (expected - expected.flat[0]) if expected.size else None
    assert array.extent() == ((0, 0) if places is None else (places.min(), places.max() + 4))


@seeded
@given(views(), st.data())
def test_a_reshape_needs_a_copy_exactly_when_numpys_does(pair, data):
    array, expected = pair
    shape, left = [], array.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([size for size in range(1, max(left, 1) + 1) if left % size == 0])))
        left //= shape[-1]
    reshaped, expected_reshaped = array.reshaped((*shape, left)), expected.reshape(*shape, left)
    assert (reshaped is not None) == (np.may_share_memory(expected, expected_reshaped) or not expected.size)
    if reshaped is not None:
        assert_array_equal(reshaped.numpy(), expected_reshaped, strict=True)


@pytest.mark.parametrize(
    "data",
    [
        np.arange(4, dtype=np.dtype("f4").newbyteorder()),
        np.frombuffer(b"\0" + np.arange(4, dtype="f4").tobytes(), "f4", offset=1),
        np.array([(number, 9) for number in range(4)], "f4, u1")["f0"],
    ],
    ids=["swapped bytes", "unaligned", "odd stride"],
)
def test_a_constant_that_kernels_cannot_read_is_copied(data):
    array = Array.of(data)
    assert array.buffer.offset % 4 == 0
    assert_array_equal(array.numpy(), np.arange(4, dtype=np.float32), strict=True)
