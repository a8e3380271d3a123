"""What compilation deduces, chooses and refuses."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.graph.building import (
    NCX,
    assert_close,
    call,
    convolved,
    convolved_ncx,
    f32,
    graph_of,
    normal,
    one_op,
    run_graph,
)
from tilewright.graph import LogicalTensor, Op, Tensor

X, WEIGHTS = normal(2, 4, 6, 5), normal(8, 4, 3, 3)
PORTS = [f32(0, X.shape), f32(1, WEIGHTS.shape)]
N = None


@pytest.mark.parametrize(
    ("auto_pad", "pads"), [("SAME_UPPER", (0, 1)), ("same_lower", (1, 0)), ("VALID", (0, 0)), ("None", (2, 2))]
)
def test_convolution_defaults_to_nxc_and_xio_and_takes_auto_pad_in_either_case(auto_pad, pads):
    x, weights = normal(2, 8, 6, 3), normal(3, 3, 3, 5)
    attributes = {"strides": [2, 2], "pads_begin": [2, 2], "pads_end": [2, 2], "auto_pad": auto_pad}
    compiled = one_op("Convolution", [f32(0, x.shape), f32(1, weights.shape)], **attributes)
    assert_close(call(compiled, x, weights), convolved(x, weights, (pads, pads), 2))


def test_conv_transpose_defaults_to_xoi():
    x, weights = normal(1, 4, 5, 3), normal(3, 3, 6, 3)
    compiled = one_op("ConvTranspose", [f32(0, (N, N, N, N)), f32(1, weights.shape)])
    assert compiled.query_logical_tensor(9).dims == (N, N, N, 6)
    assert_close(call(compiled, x, weights), convolved(x, weights[::-1, ::-1].swapaxes(2, 3), ((2, 2), (2, 2))))


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "dims"),
    [
        ("ReLU", [None], {}, None),
        ("ReLU", [()], {}, ()),
        ("LayerNorm", [(N, 3)], {"use_affine": False}, (N, 3)),
        ("Add", [(N, 1, N), (5, N, 1)], {}, (5, N, N)),
        ("Convolution", [(N, N, 9, N), (8, 4, 3, 3)], NCX | {"strides": [2, 10**9]}, (N, 8, 5, N)),
        ("MaxPool", [(2, N, 8, 3)], {"kernel": [2, 2], "strides": [2, 2]}, (2, N, 4, 3)),
        ("Interpolate", [(N, N, 3)], {"mode": "nearest", "sizes": [7]}, (N, 7, 3)),
        ("MatMul", [(N, 3, N), (7, N)], {"transpose_b": True}, (N, 3, 7)),
        ("Concat", [(N, 3, N), (2, 4, N)], {"axis": 1}, (2, 7, N)),
        ("Concat", [(2, N), (2, 4)], {"axis": -1}, (2, N)),
        ("ReduceSum", [(N, N, 3)], {"axes": [1], "keep_dims": True}, (N, 1, 3)),
        ("StaticTranspose", [(N, 2, 3)], {"order": [2, 0, 1]}, (3, N, 2)),
        ("StaticReshape", [(N, 2, 3)], {"shape": [0, -1], "special_zero": True}, (N, 6)),
        ("StaticReshape", [(N, 2, 3)], {"shape": [2, -1], "special_zero": False}, (2, N)),
    ],
)
def test_unknown_dims_leave_only_their_own_axes_unknown(kind, inputs, attributes, dims):
    compiled = one_op(kind, [f32(id, dims) for id, dims in enumerate(inputs)], **attributes)
    assert compiled.query_logical_tensor(9) == f32(9, dims)


def test_execute_binds_unknown_dims_and_checks_what_was_stated():
    compiled = one_op("Convolution", [f32(0, (N, N, N, N)), PORTS[1]], f32(9, (N, 8, 6, N)), **NCX)
    for x in (X, normal(1, 4, 6, 9), normal(0, 4, 6, 2), X):
        assert_close(call(compiled, x, WEIGHTS), convolved_ncx(x, WEIGHTS))
    with pytest.raises(tw.InvalidArgumentError, match=r"tensor 9 the shape \(1, 8, 7, 7\), but .* is stated"):
        call(compiled, normal(1, 4, 7, 7), WEIGHTS)
    with pytest.raises(tw.InvalidArgumentError, match="has 3 channels"):
        call(compiled, normal(1, 3, 6, 6), WEIGHTS)


@pytest.mark.parametrize("property", ["constant", "variable"])
def test_an_input_may_set_a_shape(property):
    compiled = one_op("ReduceSum", [PORTS[0], LogicalTensor(1, "s32", [1], property=property)])
    for axis in (1, 3):
        assert_close(call(compiled, X, np.int32([axis])), X.sum(axis, np.float64))


def test_a_shape_that_is_computed_from_data_starts_a_new_partition():
    choices, axes = LogicalTensor(1, "s32", [1, 2]), LogicalTensor(2, "s32", [1])
    graph = graph_of(Op(0, "ReduceMax", [choices], [axes], axes=[1]), Op(1, "ReduceSum", [PORTS[0], axes], [f32(3)]))
    assert len(graph.get_partitions()) == 2
    assert_close(run_graph(graph, {0: X, 1: np.int32([[0, 2]])})[0][3], X.sum(2, np.float64))


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (PORTS[:1], [f32(9)], r"inputs \[1\] are missing"),
        ([*PORTS, f32(5)], [f32(9)], "Tensor 5 is not among"),
        (PORTS, [f32(9), f32(9)], "given twice"),
        (PORTS, f32(9), "must be a list"),
        (PORTS, [f32(9, (2, 8, 6, 6))], r"tensor 9, has dims \(2, 8, 6, 5\), but \(2, 8, 6, 6\) is stated"),
        (PORTS, [f32(9, (N, N))], "is stated"),
        (PORTS, [LogicalTensor(9, "s8")], "the graph says f32"),
        (PORTS, [f32(9, (2, 8, 6, 5), strides=(240, 30, 4, 1))], "overlap"),
        ([f32(0, (N, 5, N, N)), PORTS[1]], [f32(9)], "has 5 channels"),
        ([f32(0, X.shape, layout_type="any"), PORTS[1]], [f32(9)], "other than 'any'"),
        ([f32(0, X.shape, layout_type="opaque", layout_id=1), PORTS[1]], [f32(9)], "layout_id 1 is unknown"),
    ],
)
def test_bad_ports_are_refused(inputs, outputs, message):
    (partition,) = graph_of(Op(0, "Convolution", PORTS, [f32(9)], **NCX)).get_partitions()
    with pytest.raises(tw.InvalidArgumentError, match=message):
        partition.compile(inputs, outputs)


@pytest.mark.parametrize(
    ("stated", "strides"),
    [((N, N, N, N), (240, 30, 5, 1)), ((N, 1, N, N), (240, 1, 40, 8)), ((N, N, 7, 1), (336, 42, 7, 1))],
)
def test_unknown_strides_are_filled_in_around_the_stated_ones(stated, strides):
    compiled = one_op("Convolution", PORTS, f32(9, (N,) * 4, strides=stated), **NCX)
    assert compiled.query_logical_tensor(9).strides == strides
    result = call(compiled, X, WEIGHTS)
    assert result.strides == tuple(4 * stride for stride in strides)
    assert_close(result, convolved_ncx(X, WEIGHTS))


@pytest.mark.parametrize("dims", [X.shape, (N, 4, N, N)])
def test_an_any_output_is_opaque_only_where_that_saves_a_reorder(dims):
    free = f32(9, layout_type="any")
    assert one_op("ReLU", [f32(0, dims)], free).query_logical_tensor(9) == f32(9, dims)
    compiled = one_op("Convolution", [f32(0, dims), PORTS[1]], free, **NCX)
    assert compiled.query_logical_tensor(9).layout_type == "opaque"

    inputs = [Tensor(PORTS[0], X), Tensor(PORTS[1], WEIGHTS)]
    (result,) = compiled.execute(inputs)
    assert result.numpy().flags.c_contiguous
    assert_close(result.numpy(), convolved_ncx(X, WEIGHTS))
    own = Tensor(result.logical_tensor, np.zeros(result.logical_tensor.mem_size, np.uint8))
    assert np.array_equal(compiled.execute(inputs, [own])[0].numpy(), result.numpy())
    with pytest.raises(tw.InvalidArgumentError, match="flat, contiguous buffer"):
        Tensor(result.logical_tensor, result.numpy())

    mean = one_op("ReduceMean", [LogicalTensor(9, "f32", (2, 8, 6, 5))], f32(10), axes=[2, 3])
    with pytest.raises(tw.InvalidArgumentError, match="was compiled for"):
        mean.execute([result])
    mean = one_op("ReduceMean", [result.logical_tensor], f32(10), axes=[2, 3])
    assert_close(mean.execute([result])[0].numpy(), result.numpy().mean((2, 3), np.float64))
    assert mean.explain([result]).steps[0].ops == ("ReduceMean",)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("policy", ["fusion", "debug"])
def test_a_16_bit_tensor_is_rounded_wherever_partitions_end(name, dtype, policy):
    x, square = (LogicalTensor(id, name, X.shape) for id in (0, 1))
    graph = graph_of(Op(0, "Square", [x], [square]), Op(1, "Abs", [square], [f32(2)]))
    result = run_graph(graph, {0: X.astype(dtype)}, policy)[0][2]
    assert result.dtype == np.float32
    assert np.array_equal(result, np.square(X.astype(dtype).astype(np.float32)).astype(dtype))


def test_quantisers_keep_the_dims_that_are_known():
    compiled = one_op("Quantize", [f32(0, (N, 3))], LogicalTensor(9, "u8"), scales=[0.5], zps=[10])
    assert compiled.query_logical_tensor(9).dims == (N, 3)
    assert call(compiled, np.float32([[-9, 1, 200]])).tolist() == [[0, 12, 255]]


def test_an_output_of_another_type_is_converted():
    result = call(one_op("Square", PORTS[:1], LogicalTensor(9, "f64")), X)
    assert result.dtype == np.float64 and np.array_equal(result, X * X)
    with pytest.raises(tw.InvalidArgumentError, match="tensor 9, needs a data_type"):
        one_op("TypeCast", PORTS[:1])
