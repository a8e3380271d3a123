"""Float ops between quantisers: what they are joined into, and that it gives what ONNX defines."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import reference
from tests.models import steps
from tests.quantised import Graph, assert_within_a_step, levels
from tests.reference import assert_close

U8, S8 = np.uint8, np.int8
ZERO = U8(7)
LAYER = ["IntegerConvolution", "MultiplyAdd", "RoundToLevels"]
# With powers of two, float32 is exact, and many results lie on a tie.
TWOS = 2.0 ** -(np.arange(5) % 3)


def convolved(graph, x, *, scales=TWOS / 64, zeros=None, weights=None, seed=0):
    """A padded 3x3 layer of 5 filters, with a bias."""
    weights = levels(5, x.value.shape[1], 3, 3, dtype=S8, seed=seed) if weights is None else weights
    zeros = np.zeros(np.shape(scales), weights.dtype) if zeros is None else zeros
    filters, bias = graph.dequantise(weights, scales, zeros, 0 if np.ndim(scales) else None), np.float32(TWOS * 9)
    return graph.op("Conv", [x, filters, bias], reference.conv(x.value, filters.value, bias, padding=1), pads=[1] * 4)


def started(zero=ZERO, scale=0.5, shape=(1, 5, 6, 7)):
    graph = Graph()
    return graph, graph.dequantise(graph.input(levels(*shape, dtype=zero.dtype)), scale, zero)


@pytest.mark.parametrize("zero", [U8(0), U8(131), U8(255), S8(-128), S8(-3), S8(0)], ids=repr)
def test_ties_go_to_the_even_number_before_the_zero_point_is_added(zero):
    graph, x = started(zero, 1.0)
    weights = (levels(5, 5, 3, 3, dtype=S8) // 86 + 1) * (levels(5, 5, 3, 3) < 30)
    y = convolved(graph, x, weights=weights, scales=TWOS)
    result = graph.quantise(y, 2.0, zero)
    assert np.mean(y.value / 2 % 1 == 0.5) > 0.1
    assert_array_equal(graph.run(result, exact=True), result.value, strict=True)
    assert graph.optimised(result) == (LAYER if zero.dtype == U8 else ["FlipSign", *LAYER, "FlipSign"])


@pytest.mark.parametrize(
    ("dtype", "zeros"),
    [(S8, 0), (U8, 128), (U8, 3), (S8, [0] * 5), (S8, [-128, 127, 0, 5, -9]), (U8, [0, 255, 128, 1, 77])],
)
def test_weights_may_have_either_type_and_any_zero_points(dtype, zeros):
    graph, x = started(scale=0.037)
    scales = 0.011 * (1 + np.arange(5) if np.ndim(zeros) else 1)
    y = convolved(graph, x, scales=scales, zeros=dtype(zeros), weights=levels(5, 5, 3, 3, dtype=dtype))
    result = graph.quantise(y, np.abs(y.value).max() / 150, U8(128))
    assert_within_a_step(graph.run(result), result.value)
    assert graph.optimised(result) == LAYER


@pytest.mark.parametrize("limits", [(0, None), (0, 6), (-301.3, 200.7), (None, 9)])
def test_an_activations_limits_join_those_of_the_quantiser(limits):
    graph, x = started()
    y, bounds = convolved(graph, x), [None if limit is None else np.float32(limit) for limit in limits]
    y = (
        graph.op("Relu", [y], y.value.clip(0))
        if limits == (0, None)
        else graph.op("Clip", [y, *bounds], y.value.clip(*bounds))
    )
    result = graph.quantise(y, 4.0, U8(101))
    assert_array_equal(graph.run(result, exact=True), result.value)
    assert graph.optimised(result) == LAYER


def test_a_residual_block_is_two_steps_and_keeps_every_rounding():
    graph, x = started(S8(-128))
    inner = graph.round_trip(convolved(graph, x), 4.0, S8(-128))
    outer = graph.round_trip(convolved(graph, inner, scales=TWOS / 512, seed=1), 4.0, S8(-1))
    result = graph.quantise(graph.op("Add", [outer, x], outer.value + x.value), 8.0, S8(5))
    model = graph.load(result, exact=True)
    assert_array_equal(model(*graph.inputs.values()), result.value, strict=True)
    assert [step.split("+")[0] for step in steps(model, *graph.inputs.values())] == [
        "DequantizeLinear",
        *["Convolution"] * 2,
    ]
    assert graph.optimised(result).count("FlipSign") == 2


def test_a_shortcut_layer_stores_its_levels():
    graph, x = started()
    both = [graph.round_trip(y, 4.0, U8(128)) for y in [convolved(graph, x, seed=seed) for seed in range(2)]]
    result = graph.quantise(graph.op("Add", both, both[0].value + both[1].value), 8.0, U8(128))
    model = graph.load(result, exact=True)
    assert_array_equal(model(*graph.inputs.values()), result.value)
    shortcut = "Convolution+QuantizeLinear"
    assert steps(model, *graph.inputs.values()) == [shortcut, f"{shortcut}+Add+QuantizeLinear"]


def test_an_activation_between_quantisers_runs_in_the_epilogue():
    graph, x = started()
    y = graph.round_trip(convolved(graph, x, scales=TWOS / 4096), 1 / 32, U8(120))
    gate = graph.round_trip(graph.op("Sigmoid", [y], 1 / (1 + np.exp(-y.value))), 1 / 255, U8(0))
    result = graph.quantise(graph.op("Mul", [y, gate], y.value * gate.value), 0.017, U8(16))
    model = graph.load(result, exact=True)
    assert_within_a_step(model(*graph.inputs.values()), result.value)
    assert len(steps(model, *graph.inputs.values())) == 1
    assert graph.optimised(result) == [*LAYER, "LookUp"]


def test_a_function_of_one_byte_is_looked_up_for_every_level(target):
    graph = Graph()
    x = graph.dequantise(graph.input(np.arange(259).astype(U8)), 1 / 32, U8(100))
    result = graph.quantise(graph.op("Sin", [x], np.sin(x.value)), 1 / 128, U8(128))
    assert_array_equal(graph.run(result), result.value, strict=True)
    assert graph.optimised(result) == ["LookUp"]


@pytest.mark.parametrize("zero", [U8(9), S8(-9)], ids=repr)
def test_levels_are_pooled_padded_and_resized_as_they_are(zero):
    graph, x = started(zero)
    for kind, inputs, compute, attributes in [
        ("MaxPool", [], lambda x: reference.max_pool(x, (2, 2)), {"kernel_shape": [2, 2]}),
        ("Pad", [[0, 0, 1, 0, 0, 0, 0, 2]], lambda x: np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)]), {}),
        ("Resize", [None, np.float32([1, 1, 2, 2])], lambda x: x.repeat(2, 2).repeat(2, 3), {}),
        ("Transpose", [], np.transpose, {}),
    ]:
        y = graph.quantise(graph.op(kind, [x, *inputs], compute(x.value), **attributes), 0.5, zero)
        x = graph.dequantise(y, 0.5, zero)
    assert_array_equal(graph.run(y), y.value, strict=True)
    assert [kind for kind in graph.optimised(y) if kind != "FlipSign"] == [
        "MaxPool",
        "Pad",
        "Resize",
        "StaticTranspose",
    ]


@pytest.mark.parametrize(("zero", "count_padding"), [(ZERO, 0), (U8(0), 1), (ZERO, 1)])
def test_an_average_pool_reads_levels_unless_its_padding_would_be_wrong(zero, count_padding):
    graph, x = started(zero)
    means = reference.average_pool(x.value, (2, 2), padding=1, count_padding=count_padding)
    y = graph.op("AveragePool", [x], means, kernel_shape=[2, 2], pads=[1] * 4, count_include_pad=count_padding)
    result = graph.quantise(y, 0.5, zero)
    model = graph.load(result)
    assert_array_equal(model(*graph.inputs.values()), result.value)
    assert (steps(model, *graph.inputs.values()) == ["AvgPool+QuantizeLinear"]) == (not (zero and count_padding))


@pytest.mark.parametrize("kind", ["GlobalAveragePool", "ReduceMean"])
def test_a_global_mean_reads_levels(kind):
    graph, x = started()
    axes = (2, 3) if kind == "GlobalAveragePool" else (1,)
    y = graph.op(kind, [x] if len(axes) == 2 else [x, np.array(axes)], x.value.mean(axes, keepdims=True))
    assert_close(graph.run(y), y.value)
    assert "DequantizeLinear" not in graph.optimised(y)


def test_a_convolution_does_the_padding_of_a_pad_before_it():
    graph, x = started()
    padded = graph.op("Pad", [x, [0, 0, 1, 0, 0, 0, 0, 2]], np.pad(x.value, [(0, 0), (0, 0), (1, 0), (0, 2)]))
    result = graph.quantise(convolved(graph, graph.round_trip(padded, 0.5, ZERO)), 4.0, U8(128))
    assert_array_equal(graph.run(result, exact=True), result.value)
    assert graph.optimised(result) == LAYER


def test_each_part_of_a_concat_is_requantised_by_its_own_layer():
    graph, x = started()
    parts = [graph.round_trip(convolved(graph, x, seed=seed), 4.0 * 2**seed, U8(128)) for seed in range(2)]
    whole = graph.op("Concat", parts, np.concatenate([part.value for part in parts], 1), axis=1)
    result = graph.quantise(whole, 8.0, U8(128))
    assert_array_equal(graph.run(result, exact=True), result.value)
    assert graph.optimised(result) == [*LAYER, *LAYER, "MultiplyAdd", "RoundToLevels", "Concat"]


def test_a_tensor_inside_a_layer_may_be_an_output_too():
    graph, x = started()
    y = convolved(graph, x)
    result = graph.quantise(y, 4.0, U8(128))
    floats, found, given = graph.load(y, result, x, exact=True)(*graph.inputs.values())
    assert_array_equal(floats, y.value)
    assert_array_equal(found, result.value)
    assert_array_equal(given, x.value)


def test_a_transposed_convolutions_groups_share_its_scales():
    graph, x = started(shape=(1, 4, 3, 3))
    weights = graph.dequantise(levels(4, 5, 2, 2, dtype=S8), TWOS, np.zeros(5, S8), 1)
    grouped = np.einsum("gchw,gcoij->gohiwj", x.value.reshape(2, 2, 3, 3), weights.value.reshape(2, 2, 5, 2, 2))
    y = graph.op("ConvTranspose", [x, weights], grouped.reshape(1, 10, 6, 6), strides=[2, 2], group=2)
    assert_array_equal(graph.run(y), y.value)
    assert graph.optimised(y) == ["IntegerConvTranspose", "MultiplyAdd"]


@pytest.mark.parametrize(("channels", "filters"), [(24, 1), (22, 2)])
def test_a_transposed_convolution_of_few_filters_is_one_product(channels, filters):
    assert any("one product" in step.reason for step in check_few_filters(channels, filters))


def check_few_filters(channels, filters):
    """Check a transposed convolution whose blocks lie side by side, and give its steps."""
    graph, x = started(U8(131), shape=(2, channels, 30, 31))
    weights = graph.dequantise(levels(channels, filters, 2, 2, dtype=S8), 1 / 64, S8(0))
    blocks = np.einsum("nchw,coij->nohiwj", x.value, weights.value).reshape(2, filters, 60, 62)
    result = graph.quantise(graph.op("ConvTranspose", [x, weights], blocks, strides=[2, 2]), 8.0, U8(101))
    model = graph.load(result)
    assert_array_equal(model(*graph.inputs.values()), result.value)
    return model._runner.traced(list(graph.inputs.values()))[1]


def test_weights_are_transposed_before_they_are_dequantised():
    graph, x = started(shape=(3, 9))
    weights = graph.dequantise(levels(5, 9, dtype=S8), TWOS, np.zeros(5, S8), 0)
    y = graph.op("MatMul", [x, graph.op("Transpose", [weights], weights.value.T)], x.value @ weights.value.T)
    assert_array_equal(graph.run(y), y.value)
    assert graph.optimised(y) == ["IntegerMatMul", "MultiplyAdd"]


@pytest.mark.parametrize("zero", [U8(128), S8(-77)], ids=repr)
def test_both_sides_of_a_product_may_be_activations(zero):
    graph, x = started(shape=(2, 3, 9))
    other = graph.dequantise(graph.input(levels(2, 9, 5, dtype=zero.dtype)), 0.25, zero)
    y = graph.op("MatMul", [x, other], x.value @ other.value)
    assert_array_equal(graph.run(y), y.value)
    assert "IntegerMatMul" in graph.optimised(y)


@pytest.mark.parametrize(("shape", "axis"), [((5, 5), 1), ((5, 5), -1), ((5,), -1)])
def test_weights_that_are_an_input_may_have_a_scale_for_each_filter(shape, axis):
    graph, x = started(shape=(5, 5))
    weights = graph.dequantise(graph.input(levels(*shape, dtype=S8)), TWOS, np.zeros(5, S8), axis)
    y = graph.op("MatMul", [x, weights], x.value @ weights.value)
    assert_array_equal(graph.run(y), y.value)
    assert ("IntegerMatMul" in graph.optimised(y)) == (len(shape) == 2)


@pytest.mark.parametrize("scale", [np.finfo(np.float32).eps * 0.7, np.finfo(np.float32).tiny])
def test_zero_stays_zero_under_the_tiny_scale_of_a_dead_layer(scale):
    graph = Graph()
    x = graph.dequantise(graph.input(np.arange(256, dtype=U8)), 0.37, U8(121))
    result = graph.quantise(x, scale, U8(100))
    assert_array_equal(graph.run(result), result.value)


@pytest.mark.parametrize(("zero", "axis"), [(ZERO, 0), (np.uint16(7), 1)], ids=["scales inside the sum", "16 bits"])
def test_what_integer_sums_cannot_hold_runs_in_floats(zero, axis):
    graph, x = started(zero, shape=(2, 5))
    weights = graph.dequantise(levels(5, 5, dtype=S8), TWOS, np.zeros(5, S8), axis)
    y = graph.op("MatMul", [x, weights], x.value @ weights.value)
    assert_close(graph.run(y), y.value)
    assert graph.optimised(y) == ["DequantizeLinear", "MatMul"]


def test_a_sum_that_is_shown_as_a_float_does_not_wrap_around():
    graph = Graph()
    x = graph.dequantise(graph.input(np.full((2, 70_000), 255, U8)), 0.5, U8(0))
    weights = graph.dequantise(np.full((70_000, 5), 127, S8), 0.5, S8(0))
    y = graph.op("MatMul", [x, weights], x.value @ weights.value)
    assert_close(graph.run(y), y.value, 1e-6)


def test_a_negative_scale_turns_the_maximum_round():
    graph, x = started(scale=-0.5)
    y = graph.op("MaxPool", [x], reference.max_pool(x.value, (2, 2)), kernel_shape=[2, 2])
    assert_array_equal(graph.run(y), y.value)
