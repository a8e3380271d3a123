"""The attributes and outputs that oneDNN's arithmetic kinds have, and that no ONNX op reaches."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import tilewright as tw
from tests.reference import assert_close, random
from tilewright.compiler.executable import Executable
from tilewright.compiler.program import Program
from tilewright.graph.quantisers import restate_quantisers
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op
from tilewright.runtime.planner import Settings

X = random(2, 6, 4, 6)
INT8 = np.dtype(np.int8)


def run(kind, *inputs, outputs=1, **attributes):
    tensors, count = [LogicalTensor(id, "undef", None) for id in range(len(inputs) + outputs)], len(inputs)
    op = Op(0, kind, tensors[:count], tensors[count:], **attributes)
    program = Program.of([op], range(count), range(count, len(tensors)), {})
    program = restate_quantisers(program, {0: inputs[0].dtype}, itertools.count(len(tensors)))
    results = Executable(program, Settings(2)).run(inputs)
    return results[0] if outputs == 1 else results


@pytest.mark.parametrize(("attributes", "shape"), [({}, (6,)), ({"data_format": "NCX"}, (6, 1, 1))])
def test_a_vector_runs_along_the_channels(attributes, shape):
    vector = random(6)
    assert_array_equal(run("BiasAdd", X, vector, **attributes), X + vector.reshape(shape))
    assert_array_equal(run("PReLU", X, vector, **attributes), np.where(X < 0, X * vector.reshape(shape), X))


def test_softplus_takes_a_slope():
    assert_close(run("SoftPlus", X, beta=-2.0), np.logaddexp(-2.0 * X.astype(np.float64), 0) / -2)


def test_a_masked_softmax_gives_zeros_and_each_lines_log_sum(target):
    x = X.copy()
    x[0, :, 0, 0] = x[1, 2, 1, 1] = -np.inf
    totals = np.nan_to_num(special.logsumexp(x.astype(np.float64), 1, keepdims=True), neginf=0)
    y, stats = run("SoftMax", x, outputs=2, mode="inf_as_zero")
    assert_close(y, np.exp(x - totals))
    assert_close(stats, totals)
    assert np.isnan(run("SoftMax", x)[0, :, 0, 0]).all()


def test_norms_give_their_means_and_variances():
    x, scale = X.astype(np.float64), random(24)
    y, mean, variance = run("LayerNorm", X, scale, scale, outputs=3, begin_norm_axis=2)
    assert_close(mean, x.mean((2, 3)))
    assert_close(variance, x.var((2, 3)))
    standard = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-5)
    assert_close(y, (standard + 1) * scale.reshape(4, 6))
    _, mean, variance = run("GroupNorm", X, outputs=3, groups=2, use_affine=False)
    assert_close(mean, x.reshape(2, 24, 2, 3).mean((1, 3)))
    assert_close(variance, x.reshape(2, 24, 2, 3).var((1, 3)))


def test_quantisers_take_their_parameters_as_attributes_or_as_inputs():
    scales, zeros = np.float32([0.01, 0.1, 0.5, 1]), np.int32([0, -3, 100, 1])
    where = {"qtype": "per_channel", "axis": -2}
    levels = np.clip(np.rint(X / scales[:, None] + np.float32(zeros[:, None])), -128, 127).astype(np.int8)
    assert_array_equal(run("Quantize", X, scales=scales, zps=zeros, output_type=INT8, **where), levels, strict=True)
    assert_array_equal(run("DynamicQuantize", X, scales, zeros, output_type=INT8, **where), levels, strict=True)
    assert_close(
        run("Dequantize", levels, scales=scales, zps=zeros, **where), (levels - zeros[:, None]) * scales[:, None]
    )
    assert_array_equal(run("DynamicDequantize", levels, scales[2:3]), levels / np.float32(2), strict=True)


def test_a_group_may_span_several_axes():
    levels, scales = (X * 20).astype(np.int8), random(2, 2, 4, 3)
    y = run("DynamicDequantize", levels, scales, qtype="per_group", group_shape=[1, 3, 1, 2])
    assert_array_equal(y, levels * scales.repeat(3, 1).repeat(2, 3))


def test_an_infinite_scale_needs_no_zero_point():
    assert_array_equal(run("Dequantize", np.int8([1, -1]), scales=[np.inf]), [np.inf, -np.inf])


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "cause"),
    [
        ("Add", [X, X[0]], {"auto_broadcast": "none"}, "auto_broadcast is none"),
        ("Elu", [X], {}, "'alpha' is required"),
        ("LayerNorm", [X], {}, "use_affine is True, but it has no scale"),
        ("Quantize", [X], {"scales": [1, 2], "output_type": INT8}, "qtype is per_tensor"),
    ],
)
def test_a_refusal_names_the_cause(kind, inputs, attributes, cause):
    with pytest.raises(tw.InvalidArgumentError, match=cause):
        run(kind, *inputs, **attributes)
