"""A dim that is deduced from partly unknown dims is the dim that the real sizes give."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.graph.building import f32, one_op
from tilewright.graph import LogicalTensor, Op
from tilewright.graph.unknown_dims import PartialSpec, output_dims
from tilewright.ops.operator import operator_for

N = None
WINDOW = {"kernel": [3, 2], "strides": [2, 1], "pads_begin": [1, 0], "pads_end": [1, 1]}
CASES = [
    ("Add", [(1, 3, 1), (2, 1, 1)], {}),
    ("Add", [(2, 1), (2, 1)], {"auto_broadcast": "none"}),
    ("BiasAdd", [(2, 1), (1,)], {}),
    ("PReLU", [(2, 3, 4), (1,)], {}),
    ("PReLU", [(2, 3, 4), (4,)], {}),
    ("LayerNorm", [(2, 5), (1,), (1,)], {}),
    ("LayerNorm", [(2, 3, 5), (15,), (15,)], {"begin_norm_axis": 1}),
    ("RMSNorm", [(2, 3, 5), (5,)], {"begin_norm_axis": 1}),
    ("LayerNorm", [(2, 3), (3,), (6,)], {"begin_norm_axis": 0}),
    ("RMSNorm", [(2, 5), (1, 5)], {}),
    ("RMSNorm", [(7, 1), (1, 1)], {"begin_norm_axis": 0}),
    ("GroupNorm", [(1, 4, 34), (34,), (34,)], {"groups": 17}),
    ("MatMul", [(1, 3, 1), (2, 1, 5)], {}),
    ("MatMul", [(3, 4), (4, 5), (1, 5)], {}),
    ("MatMul", [(3, 0), (0, 5)], {}),
    ("Concat", [(1, 3, 1), (1, 4, 1)], {"axis": 1}),
    ("Convolution", [(1, 9, 1), (3, 1, 4), (4,)], {"strides": [2]}),
    ("Convolution", [(2, 9, 6), (3, 2, 3)], {"groups": 3, "auto_pad": "same_upper"}),
    ("ConvTranspose", [(1, 4, 3), (3, 6, 3)], {"strides": [2], "auto_pad": "same_lower"}),
    ("MaxPool", [(1, 1, 8, 3)], WINDOW),
    ("AvgPool", [(2, 6, 5, 1)], WINDOW | {"rounding_type": "ceil", "exclude_pad": True}),
    ("Interpolate", [(2, 10, 8, 3)], {"mode": "linear", "scales": [2**0.5, 0.5]}),
    ("StaticReshape", [(1, 2, 17)], {"shape": [17, -1], "special_zero": False}),
    ("StaticReshape", [(1, 6)], {"shape": [6], "special_zero": False}),
    ("StaticReshape", [(0, 6)], {"shape": [0, 2, -1], "special_zero": True}),
    ("ReduceMax", [(2, 1, 3)], {"axes": [1]}),
    ("SoftMax", [(2, 1)], {}),
]


def deduced(kind, inputs, **attributes):
    compiled = one_op(kind, [f32(id, dims) for id, dims in enumerate(inputs)], **attributes)
    return compiled.query_logical_tensor(9).dims


def with_unknowns(shape):
    return [None, *itertools.product(*((size, None) for size in shape))]


@pytest.mark.parametrize(("kind", "shapes", "attributes"), CASES)
def test_deduced_dims_agree_with_the_real_ones(kind, shapes, attributes):
    real = deduced(kind, shapes, **attributes)
    operator = operator_for(Op(0, kind, [f32(id) for id in range(len(shapes))], [f32(9)], **attributes))
    for inputs in itertools.product(*map(with_unknowns, shapes)):
        dims, *_ = output_dims(operator, [PartialSpec(np.dtype(np.float32), x) for x in inputs]) or [None]
        assert dims is None or all(dim in (None, size) for dim, size in zip(dims, real, strict=True)), inputs


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "dims"),
    [
        ("Convolution", [None, (3, 3, 1, 8)], {}, (N, N, N, 8)),
        ("Convolution", [(2, 9, 9, N), (3, 3, N, 8)], {}, (2, 7, 7, 8)),
        ("StaticReshape", [None], {"shape": [17, -1], "special_zero": False}, (17, N)),
        ("LayerNorm", [(N, 3), None, None], {}, (N, 3)),
        ("StaticReshape", [None], {"shape": [0, 1, -1], "special_zero": True}, (N, 1, N)),
        ("BiasAdd", [(2, N, N), None], {}, (2, N, N)),
        ("Concat", [(N, 3), (1, 4)], {"axis": 1}, (1, 7)),
        ("Concat", [(2, 3), None], {"axis": 1}, (2, N)),
        ("Concat", [None, (2, 3, 4), None], {"axis": -1}, (2, 3, N)),
        ("Convolution", [None, (3, 3, 1, 8), None], {}, (N, N, N, 8)),
        ("Convolution", [(2, 9, 9, 1), None, None], {}, (2, N, N, N)),
        ("ConvTranspose", [None, (3, 3, 8, 1), None], {}, (N, N, N, 8)),
        ("ConvTranspose", [(2, 9, 9, 1), None, None], {}, (2, N, N, N)),
        ("Interpolate", [(2, N, 8, 3)], {"mode": "linear", "scales": [2**0.5, 0.5]}, (2, N, 4, 3)),
    ],
)
def test_dims_that_no_unknown_one_reaches_are_deduced(kind, inputs, attributes, dims):
    assert deduced(kind, inputs, **attributes) == dims


def test_sizes_from_an_input_leave_the_batch_and_channels_known():
    compiled = one_op("Interpolate", [f32(0, (2, 4, 6, 3)), LogicalTensor(1, "s32", [2])], mode="linear")
    assert compiled.query_logical_tensor(9).dims == (2, N, N, 3)


def test_a_refusal_shows_unknown_dims_as_none():
    with pytest.raises(tw.InvalidArgumentError, match=r"\(None, 3\) and \(None, 4\) do not broadcast"):
        deduced("Add", [(N, 3), (N, 4)])
