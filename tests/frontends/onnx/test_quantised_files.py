"""Every form that ONNX Runtime's tools write loads, and is as near its float model as ONNX Runtime's own run is."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import tilewright as tw
from tests.models import build, node, onnx_runtime
from tests.reference import random
from zoo import quantising
from zoo.network import Network

IMAGE = random(2, 3, 12, 12)
SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}}
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
# ONNX Runtime's kernels for AVX2 saturate on weights of the full range.
QOPERATOR = {"quant_format": QuantFormat.QOperator, "reduce_range": True}
STATIC = {
    "qdq": {"per_channel": True},
    "qdq unsigned": UNSIGNED,
    "qdq symmetric": SYMMETRIC,
    "qdq 16 bits": {"activation_type": QuantType.QUInt16},
    "qdq 4-bit weights": {"weight_type": QuantType.QInt4, "per_channel": True},
    "qoperator": {**QOPERATOR, "per_channel": True, "activation_type": QuantType.QUInt8},
    "qoperator signed": QOPERATOR,
}


def network():
    net = Network(IMAGE.shape)
    x = net.pool(net.conv(net.INPUT, 8, 1))
    x = net.concat(x, net.op("Add", x, net.conv(net.depthwise(x, 1, "Relu6"), 8, 1, activation=None)))
    return net.serialize(net.classify(net.conv(x, 8, 1), 40))


def assert_as_near(quantised, source, feeds):
    (exact,), (theirs,) = (onnx_runtime(onnx.load_from_string(each), feeds).values() for each in (source, quantised))
    (ours,) = tw.load(quantised).run(feeds).values()
    assert np.linalg.norm(ours - exact) <= 1.2 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("form", STATIC)
def test_static_forms(form):
    assert_as_near(quantising.static(network(), [{"x": IMAGE}], **STATIC[form]), network(), {"x": IMAGE})


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize(
    ("kind", "x", "weights"),
    [("Gemm", (1, 8), (8, 1)), ("MatMul", (5, 8), (8, 1)), ("Conv", (1, 4, 3, 3), (1, 4, 3, 3))],
)
def test_a_binary_classifier(kind, x, weights, form):
    feeds = {"x": random(*x)}
    model = build([node(kind, "x w", "logit"), node("Sigmoid", "logit")], feeds, {"w": random(*weights) / 4})
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * len(x)))
    samples = [{"x": feeds["x"] * factor} for factor in (-3, 3)]
    quantised = quantising.static(model.SerializeToString(), samples, **STATIC[form])
    expected = onnx_runtime(onnx.load_from_string(quantised), feeds)["y"]
    np.testing.assert_allclose(tw.load(quantised)(feeds["x"]), expected, atol=1 / 255)


def test_dynamic_convolutions():
    assert_as_near(quantising.dynamic(network(), weight_type=QuantType.QUInt8), network(), {"x": IMAGE})


def sequence_model():
    """An embedding, an LSTM and a linear layer."""
    nodes = [
        node("Gather", "table ids", "x"),
        node("LSTM", "x w r", "h", hidden_size=16, direction="bidirectional"),
        node("MatMul", "h head"),
    ]
    weights = {"table": random(9, 32), "w": random(2, 64, 32) / 6, "r": random(2, 64, 16) / 4, "head": random(16, 24)}
    feeds = {"ids": np.arange(12).reshape(6, 2) % 9}
    return build(nodes, feeds, weights, opset=21), feeds


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm(per_channel):
    model, feeds = sequence_model()
    source = model.SerializeToString()
    quantised = quantising.dynamic(source, per_channel=per_channel, reduce_range=True)
    assert "DynamicQuantizeLSTM" in {each.op_type for each in onnx.load_from_string(quantised).graph.node}
    assert_as_near(quantised, source, feeds)


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("form", [QuantFormat.QOperator, QuantFormat.QDQ])
def test_blocked_weights(form, is_symmetric):
    tool = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    model, feeds = sequence_model()
    source, kinds = model.SerializeToString(), ("MatMul", "Gather") if form == QuantFormat.QOperator else ("MatMul",)
    quantiser = tool.MatMulNBitsQuantizer(
        model, block_size=16, is_symmetric=is_symmetric, quant_format=form, op_types_to_quantize=kinds
    )
    quantiser.process()
    assert_as_near(quantiser.model.model.SerializeToString(), source, feeds)
