"""Descriptions of tensors."""

import pickle

import pytest

import tilewright as tw
from tests.graph.building import f32
from tilewright.graph import LogicalTensor


@pytest.mark.parametrize(
    ("dims", "ndims", "strides"),
    [
        (None, -1, None),
        ([], 0, ()),
        ([2, 3, 4], 3, (12, 4, 1)),
        ([2, 0, 4], 3, (4, 4, 1)),
        ([2, None, 4], 3, (None, 4, 1)),
        ([2, -(2**63), 4], 3, (None, 4, 1)),
    ],
)
def test_strides_are_row_major_as_far_as_they_are_known(dims, ndims, strides):
    assert (f32(0, dims).ndims, f32(0, dims).strides) == (ndims, strides)


@pytest.mark.parametrize(
    ("tensor", "size"),
    [
        (f32(0, []), 4),
        (f32(0, [2, 0]), 0),
        (f32(0, [2, 3], strides=[1, 2]), 24),
        (f32(0, [2, 3], strides=[8, 1]), 64),
        (f32(0, [5, 3], strides=[0, 1]), 12),
        (LogicalTensor(0, "bf16", [3]), 6),
        (LogicalTensor(0, "s64", [3]), 24),
        (LogicalTensor(0, "boolean", [3]), 3),
        (LogicalTensor(0, "s4", [3]), 2),
    ],
)
def test_mem_size_counts_bytes(tensor, size):
    assert tensor.mem_size == size


def test_a_description_is_an_immutable_value_that_its_repr_rebuilds():
    tensors = [
        f32(1, [2, 3]),
        f32(2, [2, 3]),
        f32(1, [2, 3], strides=[1, None]),
        f32(1, [2, 3], property="constant"),
        f32(1, [2, 3], layout_type="any"),
        f32(1, [2, 3], layout_type="opaque", layout_id=4),
    ]
    assert len({*tensors, f32(1, (2, 3), strides=(3, 1))}) == len(tensors)
    assert [eval(repr(x)) for x in tensors] == pickle.loads(pickle.dumps(tensors)) == tensors
    with pytest.raises(AttributeError):
        tensors[0].dims = (1,)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: f32(-1), "id is -1"),
        (lambda: LogicalTensor(3, "float32"), "Tensor 3: data_type is 'float32'"),
        (lambda: f32(3, [2, -1]), "dims is"),
        (lambda: f32(3, [2.0]), "dims is"),
        (lambda: f32(3, 4), "dims is 4"),
        (lambda: f32(3, [1] * 33), "the most is 32"),
        (lambda: f32(3, [2], strides=[-1]), "strides is"),
        (lambda: f32(3, [2], strides=[1, 1]), "one entry for each"),
        (lambda: f32(3, [2], layout_type="any", strides=[1]), "cannot have strides"),
        (lambda: f32(3, [2], layout_type="opaque"), "needs a layout_id"),
        (lambda: f32(3, [2], layout_id=1), "no other has one"),
        (lambda: f32(3, [2], property="fixed"), "property is 'fixed'"),
        (lambda: f32(3, [2]).layout_id, "no layout_id"),
        (lambda: f32(3, [2], layout_type="any").strides, "no strides"),
        (lambda: f32(3, [2], layout_type="opaque", layout_id=1).strides, "no strides"),
        (lambda: f32(3, [2], layout_type="any").mem_size, "no mem_size"),
        (lambda: f32(3, [None]).mem_size, "no mem_size"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        mistake()
