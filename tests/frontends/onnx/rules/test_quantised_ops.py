"""The ops of QOperator, dynamically quantised and 4-bit files, and what is refused of them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

import tilewright as tw
from tests import reference
from tests.models import build, node, onnx_runtime, run
from tests.quantised import Graph, assert_within_a_step, dequantise, levels, quantise
from tests.reference import assert_close, random

U8, S8, F32 = np.uint8, np.int8, np.float32
SCALES = F32([0.01, 0.02, 0.005, 0.013, 0.007])
BIAS = levels(5, dtype=np.int16).astype(np.int32)


@pytest.mark.parametrize("zero", [U8(200), S8(-100)], ids=repr)
def test_qlinear_conv_pads_with_its_zero_point(zero):
    graph, x, weights = Graph(), levels(1, 5, 6, 7, dtype=zero.dtype), levels(5, 5, 3, 3, dtype=S8)
    sums = reference.conv(dequantise(x, 1, zero), weights, BIAS, padding=1)
    expected = quantise(sums * (0.1 * SCALES.astype(float))[:, None, None], 1.3, zero)
    inputs = [graph.input(x), F32(0.1), zero, weights, SCALES, np.zeros(5, S8), F32(1.3), zero, BIAS]
    y = graph.op("QLinearConv", inputs, expected, pads=[1] * 4)
    assert_within_a_step(graph.run(y), expected)
    assert "IntegerConvolution" in graph.optimised(y)


@pytest.mark.parametrize(("x_zero", "w_zero"), [(U8(0), S8(0)), (S8(-128), U8(128)), (U8(3), U8(1)), (None, None)])
def test_integer_sums_are_exact_beyond_float32(x_zero, w_zero):
    graph = Graph()
    x = np.maximum(levels(1, 301, 3, 3), 250) if x_zero is None or x_zero >= 0 else np.full((1, 301, 3, 3), 127, S8)
    weights = np.maximum(levels(5, 301, 3, 3, dtype=S8 if w_zero is None else w_zero.dtype), 125)
    sums = reference.conv(dequantise(x, 1, x_zero or 0), dequantise(weights, 1, w_zero or 0), padding=1)
    y = graph.op("ConvInteger", [graph.input(x), weights, x_zero, w_zero], sums.astype(np.int32), pads=[1] * 4)
    assert sums.max() > 2**24
    assert_array_equal(graph.run(y), y.value, strict=True)
    assert "IntegerConvolution" in graph.optimised(y)


@pytest.mark.parametrize("a_zero", [U8(9), U8([1, 200, 77])], ids=["one", "rows"])
def test_matmul_integer_takes_zero_points_for_rows_and_columns(a_zero):
    graph, a, b, b_zero = Graph(), levels(3, 900), levels(900, 5), levels(5)
    sums = (a.astype(int) - np.reshape(a_zero, (-1, 1))) @ (b.astype(int) - b_zero)
    y = graph.op("MatMulInteger", [graph.input(a), b, a_zero, b_zero], sums.astype(np.int32))
    assert_array_equal(graph.run(y), y.value, strict=True)


@pytest.mark.parametrize("kind", ["MatMulInteger", "MatMul"])
def test_levels_with_no_zero_point_keep_their_type_through_other_ops(kind):
    graph, weights = Graph(), levels(9, 5, dtype=S8)
    x = graph.op("Transpose", [graph.op("QuantizeLinear", [graph.input(random(9, 3)), F32(0.01)], None)], None)
    if kind == "MatMul":
        x, weights = (graph.op("DequantizeLinear", [each, F32(0.5)], None) for each in (x, weights))
    assert "IntegerMatMul" in graph.optimised(graph.op(kind, [x, weights], None))


def test_dynamic_quantisation_runs_on_kernels():
    graph, x, weights = Graph(), random(2, 3, 9), levels(9, 5, dtype=S8)
    scale = F32(np.ptp(x)) / F32(255)
    zero = quantise(-x.min(), scale, U8(0))
    expected = dequantise(quantise(x, scale, zero), scale, zero) @ dequantise(weights, SCALES, S8([0] * 5), 1) + SCALES
    y = graph.op("com.microsoft.DynamicQuantizeMatMul", [graph.input(x), weights, SCALES, None, SCALES], expected)
    model = graph.load(y)
    assert_close(model(x), expected)
    assert "IntegerMatMul" in graph.optimised(y)
    assert not any(step.is_host for step in model.explain(x).steps)


@pytest.mark.parametrize(
    "x",
    [random(3, 5001), -np.abs(random(7, 80))[:, :67], np.abs(random(2, 3, 4)).T, F32(3)],
    ids=lambda x: str(x.shape),
)
def test_a_dynamic_range_covers_every_element_and_zero(x):
    found = run([node("DynamicQuantizeLinear", "x", "y s z")], {"x": np.asarray(x)}, outputs="y s z", threads=2)
    scale = (x.max(initial=0) - x.min(initial=0)) / F32(255)
    zero = quantise(-x.min(initial=0), scale, U8(0))
    assert found[1:] == (scale, zero)
    assert_within_a_step(found[0], np.asarray(quantise(x, scale, zero)))


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("where", [0, 70, 98, slice(None)], ids=str)
def test_nan_is_left_out_of_a_dynamic_range(where, is_constant):
    nodes, x = [node("DynamicQuantizeLinear", "x", "y s z")], random(99).copy()
    x[where] = 0
    expected = onnx_runtime(build(nodes, {"x": x}, outputs="y s z"), {"x": x})
    x[where], expected["y"][where] = np.nan, 0
    inputs, constants = ({}, {"x": x}) if is_constant else ({"x": x}, {})
    for found, wanted in zip(run(nodes, inputs, constants, "y s z"), expected.values(), strict=True):
        assert_array_equal(found, wanted, strict=True)


X, IN, OTHER, OUT = levels(1, 5, 4, 4), (F32(0.03), U8(120)), (F32(0.05), U8(77)), (F32(0.04), U8(90))
# ONNX Runtime's kernels for AVX2 saturate on larger weights.
ROWS, SMALL = levels(3, 9), levels(9, 5, dtype=S8) // 2
MICROSOFT = {
    "QLinearAdd": ([X, *IN, levels(5, 1, 1), *OTHER, *OUT], {}),
    "QLinearMul": ([X, *IN, levels(5, 1, 1), *OTHER, *OUT], {}),
    "QLinearLeakyRelu": ([X, *IN, *OUT], {"alpha": 0.3}),
    "QLinearSigmoid": ([X, *IN, F32(1 / 256), U8(0)], {}),
    "QLinearSoftmax": ([X, *IN, F32(1 / 256), U8(0)], {"opset": 11, "axis": 2}),
    "QLinearAveragePool": ([X, *IN, *OUT], {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}),
    "QLinearGlobalAveragePool": ([X, *IN, *OUT], {"channels_last": 1}),
    "QLinearConcat": ([*OUT, X, *IN, X[:, :2], *OTHER], {"axis": 1}),
    "QLinearWhere": ([X > 99, X, *IN, X[:, ::-1], *OTHER, *OUT], {}),
    "QGemm": ([ROWS, *IN, SMALL.T, SCALES, S8([0] * 5), BIAS // 9, *OUT], {"alpha": 0.5, "transB": 1}),
    "QGemm to floats": ([ROWS.T, *IN, SMALL, F32(0.1), S8(0), BIAS[:3, None]], {"transA": 1}),
    "QAttention": (
        [
            levels(2, 3, 8),
            levels(8, 24, dtype=S8) // 2,
            random(24),
            F32(0.01),
            F32(0.01),
            np.int32([3, 2]),
            U8(99),
            S8(0),
        ],
        {"num_heads": 2},
    ),
    "QEmbedLayerNormalization": (
        [
            np.int32([[4, 0, 2]]),
            np.int32([[0, 1, 1]]),
            *(levels(n, 8) for n in (5, 4, 2)),
            *levels(2, 8),
            None,
            *SCALES,
            *levels(5),
        ],
        {"epsilon": 1e-5},
    ),
    "MatMulIntegerToFloat": ([ROWS, SMALL, F32(0.1), SCALES, U8(7), S8([1, 2, 3, 4, 5]), SCALES], {}),
    "MatMulIntegerToFloat with its scales swapped": ([ROWS, SMALL, SCALES, F32(0.1), U8(7), S8(1), SCALES], {}),
    "MatMulIntegerToFloat with square weights": ([ROWS[:, :5], SMALL[:5], SCALES - SCALES[0], F32(0.1), U8(7)], {}),
    "MatMulIntegerToFloat with a scale for each row": ([ROWS, SMALL, SCALES[:3, None], SCALES, U8(7)], {}),
    "QLinearAdd of a tensor of zeros": ([X, *IN, levels(5, 1, 1), F32(0), U8(0), *OUT], {}),
}


@pytest.mark.parametrize("name", MICROSOFT)
def test_microsofts_ops_agree_with_onnx_runtime(name):
    graph, (inputs, attributes) = Graph(), MICROSOFT[name]
    first = next(number for number, x in enumerate(inputs) if np.ndim(x))
    inputs = [graph.input(x) if number == first else x for number, x in enumerate(inputs)]
    y = graph.op(f"com.microsoft.{name.split()[0]}", inputs, None, **attributes)
    if name == "QEmbedLayerNormalization":
        graph.nodes[0].output.append("lengths")
    found, expected = graph.run(y), graph.onnx_runtime(y)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found.astype(float), expected, rtol=1e-5, atol=1 if found.dtype == U8 else 1e-5)


@pytest.mark.parametrize("zeros", [None, "packed", "floats"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_blocks_of_few_bits_are_widened(bits, zeros):
    graph, scales = Graph(), random(5, 3)
    weights, given = levels(5, 48) >> (8 - bits), levels(5, 4) >> (8 - bits)
    given = {None: np.full((5, 4), 1 << (bits - 1)), "packed": given, "floats": given + F32(0.5)}[zeros]

    def packed(x):
        return (x.reshape(5, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(U8)

    stored = None if zeros is None else given[:, :3] if zeros == "floats" else packed(given)[:, : -(-3 * bits // 8)]
    x = graph.input(random(3, 41))
    expected = (
        x.value @ ((weights - given[:, :3].astype(float).repeat(16, 1)) * scales.repeat(16, 1))[:, :41].T + SCALES
    )
    inputs = [x, packed(weights).reshape(5, 3, -1), scales, stored, None, SCALES]
    y = graph.op("com.microsoft.MatMulNBits", inputs, expected, K=41, N=5, bits=bits, block_size=16)
    assert_close(graph.run(y), expected)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_the_code_books_of_bitsandbytes(quant_type):
    graph = Graph()
    inputs = [graph.input(random(3, 41)), levels(103), np.abs(random(13))]
    y = graph.op("com.microsoft.MatMulBnb4", inputs, None, K=41, N=5, block_size=16, quant_type=quant_type)
    assert_close(graph.run(y), graph.onnx_runtime(y), 1e-6)


def test_a_table_packed_into_bytes_is_gathered():
    graph = Graph()
    inputs = [levels(6, 24), graph.input(np.array([[5, 0], [-1, 2]])), random(6, 3), levels(6, 2)]
    y = graph.op("com.microsoft.GatherBlockQuantized", inputs, None, block_size=16)
    assert_close(graph.run(y), graph.onnx_runtime(y))


@pytest.mark.parametrize(("number", "zero"), [(TensorProto.INT4, -3), (TensorProto.UINT4, 5)])
def test_four_bit_levels_keep_their_range(number, zero):
    x = {"x": random(3, 5) * 9}
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z")]
    source = build(nodes, x, {"s": F32(0.7)}, opset=21)
    source.graph.initializer.append(helper.make_tensor("z", number, [], [zero]))
    assert_array_equal(tw.load(source.SerializeToString())(x["x"]), onnx_runtime(source, x)["y"])


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_pruned_filter_may_have_a_scale_of_zero(is_constant):
    graph, weights = Graph(), random(5, 5, 1, 1) * F32([1, 0, 1, 1, 0]).reshape(5, 1, 1, 1)
    parameters = np.abs(weights).max(axis=(1, 2, 3)) / F32(127), S8([0] * 5)
    rounded = graph.op("QuantizeLinear", [weights if is_constant else graph.input(weights), *parameters], None, axis=0)
    restored = graph.op("DequantizeLinear", [rounded, *parameters], None, axis=0)
    y = graph.op("Conv", [graph.dequantise(graph.input(X), *IN), restored, SCALES], None)
    assert_close(graph.run(y), graph.onnx_runtime(y))
    assert_array_equal(graph.run(rounded), graph.onnx_runtime(rounded), strict=True)


@pytest.mark.parametrize(
    ("number", "value", "cause"),
    [
        (1, F32(-1), "x_scale holds -1.0, but a scale must be finite and not negative"),
        (1, SCALES, r"per_tensor, but a parameter has shape \(5,\)"),
        (1, np.int32(1), "x_scale is int32, but a scale must be a float"),
        (2, S8(0), "zero point is int8, so its levels must be too, but are uint8"),
        (2, np.int32(300), "its input is uint8, so its zero point must be too, but is int32"),
        (2, U8([1] * 5), r"per_tensor, but a parameter has shape \(5,\)"),
        (4, F32([1, 1, np.nan, 1, 1]), "w_scale holds nan, but a scale must be finite"),
        (4, SCALES[:3], r"has shape \(3,\), but axis 0 of the input \(5, 5, 1, 1\) has size 5"),
        (5, S8([0, 0]), r"has shape \(2,\), but axis 0"),
        (5, U8([0] * 5), "its input is int8, so its zero point must be too, but is uint8"),
        (6, F32(np.inf), "y_scale holds inf"),
        (6, None, "y_scale is missing"),
        (7, F32(0), "not to float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_scale_or_zero_point_is_named(number, value, cause):
    graph = Graph()
    inputs = [graph.input(X), *IN, levels(5, 5, 1, 1, dtype=S8), SCALES, S8([0] * 5), *OUT]
    inputs[number] = value
    with pytest.raises(tw.Error, match=f"'t0': .*{cause}"):
        graph.run(graph.op("QLinearConv", inputs, None))


@pytest.mark.parametrize(
    ("kind", "x", "scale"), [("QuantizeLinear", random(3), np.inf), ("DequantizeLinear", X, np.nan)]
)
def test_a_quantisers_bad_scale_is_refused_at_load(kind, x, scale):
    graph = Graph()
    with pytest.raises(tw.InvalidArgumentError, match=f"{kind} 't0': ._scale holds {scale}"):
        graph.load(graph.op(kind, [graph.input(x), F32(scale)], None))
