"""The attributes and types of the public kinds that oneDNN's sample graphs leave out."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tilewright as tw
from tests.graph.building import assert_close, call, f32, graph_of, normal, one_op
from tilewright.graph import Graph, LogicalTensor, Op, Tensor


@pytest.mark.parametrize(
    ("kind", "count", "attributes", "message"),
    [
        ("Convolution", 2, {"strides": [0, 1]}, r"strides is \(0, 1\)"),
        ("Convolution", 2, {"dilations": [-1, 1]}, "dilations is"),
        ("Convolution", 2, {"groups": 0}, "groups is 0"),
        ("ConvTranspose", 2, {"output_padding": [-1, 0]}, "output_padding is"),
        ("MaxPool", 1, {"kernel": [0, 2]}, "kernel is"),
        ("GroupNorm", 3, {"groups": -2}, "groups is -2"),
        ("RMSNorm", 1, {"epsilon": -1.0}, "epsilon is -1.0"),
        ("RMSNorm", 1, {"epsilon": float("nan")}, "epsilon is nan"),
        ("ReduceSum", 1, {"axes": [1, 1]}, "axes is"),
        ("StaticTranspose", 1, {"order": [0, -2]}, "order is"),
        ("StaticTranspose", 1, {"order": [0, 3]}, "order is"),
        ("StaticReshape", 1, {"shape": [-1, -1], "special_zero": False}, "shape is"),
        ("StaticReshape", 1, {"shape": [-2], "special_zero": False}, "shape is"),
        ("Interpolate", 1, {"mode": "nearest"}, "it needs either sizes or scales"),
        ("Interpolate", 1, {"mode": "nearest", "scales": [0.0]}, "scales is"),
        ("Interpolate", 1, {"mode": "nearest", "sizes": [-1]}, "sizes is"),
        ("SoftPlus", 1, {"beta": 0}, "beta is 0"),
        ("Quantize", 1, {"scales": [1.0], "zps": [2**40]}, "zps is"),
        ("Clamp", 1, {"min": 0, "max": 10**400}, "max is 1000"),
        ("MatMul", 2, {"accumulation_mode": "fast"}, "accumulation_mode is 'fast'"),
    ],
)
def test_a_value_that_fits_no_input_is_refused_when_its_op_is_added(kind, count, attributes, message):
    graph = Graph()
    with pytest.raises(tw.InvalidArgumentError, match=f"{kind} 'bad': {message}"):
        graph.add_op(Op(0, kind, [f32(id) for id in range(count)], [f32(9)], name="bad", **attributes))
    assert graph.ops == []


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (Op(0, "Softmax", [f32(0)], [f32(1)]), "Did you mean SoftMax?"),
        (Op(0, "RMSNorm", [f32(0)], [f32(1), f32(2)]), "second output"),
        (Op(0, "DynamicQuantize", [f32(0), f32(1)], [LogicalTensor(2, "s8")], mask=3), "mask"),
        (Op(0, "Select", [f32(0), f32(1), f32(2)], [f32(3)]), "condition is f32"),
    ],
)
def test_a_form_that_cannot_run_is_left_to_the_caller(op, reason):
    (partition,) = graph_of(op).get_partitions()
    assert not partition.is_supported and reason in partition.reason


@pytest.mark.parametrize("dims", [(4, 4), None])
@pytest.mark.parametrize(("narrow", "dtype", "wide"), [("s8", np.int8, "s32"), ("u8", np.uint8, "f32")])
@pytest.mark.parametrize(
    ("kind", "count", "attributes", "reference"),
    [
        ("MatMul", 2, {}, np.matmul),
        ("Add", 2, {}, np.add),
        ("Square", 1, {}, np.square),
        ("ReduceSum", 1, {"axes": [0]}, lambda x: x.sum(0)),
    ],
)
def test_integers_do_not_wrap_on_the_way_to_a_wider_output(
    dims, narrow, dtype, wide, kind, count, attributes, reference
):
    arrays = np.random.default_rng(0).integers(0, 256, (count, 4, 4)).astype(dtype)
    inputs = [LogicalTensor(id, narrow, dims) for id in range(count)]
    found = call(one_op(kind, inputs, LogicalTensor(9, wide), **attributes), *arrays)
    assert np.array_equal(found, reference(*arrays.astype(np.int64)))


def test_bfloat16_results_land_in_a_torch_tensor():
    x, out = torch.from_numpy(normal(2, 3)).bfloat16(), torch.zeros(2, 3).bfloat16()
    compiled = one_op("ReLU", [LogicalTensor(0, "bf16", x.shape)])
    compiled.execute([Tensor(compiled.query_logical_tensor(0), x)], [Tensor(compiled.query_logical_tensor(9), out)])
    assert torch.equal(out, x.relu())


@pytest.mark.parametrize("mode", ["strict", "relaxed", "any", "f32", "f16", "s32"])
def test_every_accumulation_mode_gets_full_precision(mode):
    a, b = normal(33, 5), normal(7, 33)
    compiled = one_op(
        "MatMul", [f32(0, a.shape), f32(1, b.shape)], transpose_a=True, transpose_b=True, accumulation_mode=mode
    )
    assert_close(call(compiled, a, b), a.T.astype(np.float64) @ b.T)


@pytest.mark.parametrize(("attributes", "axes"), [({}, (2,)), ({"begin_norm_axis": 1, "epsilon": 0.5}, (1, 2))])
@pytest.mark.parametrize("has_gamma", [False, True])
def test_rms_norm_scales_by_the_last_axes(attributes, axes, has_gamma):
    x, gamma = normal(2, 3, 5), normal(5)
    arrays = [x, gamma][: 1 + has_gamma]
    found = call(one_op("RMSNorm", [f32(id, y.shape) for id, y in enumerate(arrays)], **attributes), *arrays)
    squares = np.square(x, dtype=np.float64).mean(axes, keepdims=True)
    assert_close(found, x / np.sqrt(squares + attributes.get("epsilon", 1e-5)) * (gamma if has_gamma else 1))


@pytest.mark.parametrize(
    ("attributes", "options"),
    [
        ({"mode": "nearest"}, {"mode": "nearest-exact"}),
        ({"mode": "linear"}, {"mode": "bilinear"}),
        (
            {"mode": "bilinear", "coordinate_transformation_mode": "align_corners"},
            {"mode": "bilinear", "align_corners": True},
        ),
    ],
)
@pytest.mark.parametrize("given", ["sizes", "scales", "input"])
def test_interpolate_resizes_channels_last_images(attributes, options, given):
    x, sizes = normal(2, 4, 6, 3), np.int32([10, 3])
    expected = functional.interpolate(torch.from_numpy(x).double().permute(0, 3, 1, 2), (10, 3), **options)
    lists = {"sizes": {"sizes": sizes}, "scales": {"scales": [2.5, 0.5]}, "input": {}}[given]
    count = 1 if lists else 2
    compiled = one_op("Interpolate", [f32(0, x.shape), LogicalTensor(1, "s32", [2])][:count], **attributes, **lists)
    assert_close(call(compiled, *[x, sizes][:count]), expected.permute(0, 2, 3, 1).numpy())


@pytest.mark.parametrize(("stated", "side"), [((1, 4, 4, 1), 4), ((1, 3, 3, 1), 3), (None, 3)])
def test_a_pool_that_rounds_up_keeps_a_window_of_padding_if_the_stated_output_has_it(stated, side):
    window = {"kernel": [2, 2], "strides": [2, 2], "pads_begin": [1, 1], "pads_end": [1, 1], "rounding_type": "ceil"}
    x = normal(1, 5, 5, 1)
    padded = np.pad(x[0, :, :, 0], (1, 2), constant_values=-np.inf)
    y = call(one_op("MaxPool", [f32(0, x.shape)], f32(9, stated), **window), x)
    np.testing.assert_array_equal(y[0, :, :, 0], padded.reshape(4, 2, 4, 2).max((1, 3))[:side, :side])


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Interpolate", {"mode": "linear", "sizes": [2**24, 3]}),
        ("MaxPool", {"kernel": [2, 2], "strides": [1, 1], "pads_begin": [2**24, 1], "pads_end": [1, 1]}),
    ],
)
def test_a_small_graph_that_asks_for_a_vast_axis_is_refused(kind, attributes):
    with pytest.raises(tw.UnsupportedError, match="the most is"):
        call(one_op(kind, [f32(0, (1, 4, 4, 2))], **attributes), normal(1, 4, 4, 2))
