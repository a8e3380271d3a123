"""`tilewright quantize` writes a standard file that keeps within its bound."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.models import build, node
from tests.reference import random

SHAPE = (1, 8, 10, 10)


def save(nodes, constants, **options):
    Path("model.onnx").write_bytes(build(nodes, {"x": random(*SHAPE)}, constants, **options).SerializeToString())
    return "model.onnx"


@pytest.fixture
def samples():
    Path("samples").mkdir()
    for number in range(8):
        np.save(f"samples/{number}.npy", random(*SHAPE, seed=number))
    return "samples"


def chain(outlier=1, opset=17):
    """Four layers. One channel of the third's input is `outlier` times the others, which its weights undo."""
    weights = {f"w{number}": random(8, 8, 3, 3, seed=number) / 6 for number in range(4)}
    weights["w1"][0] *= outlier
    weights["w2"][:, 0] /= outlier
    nodes = []
    for number, x in enumerate(("x", "r0", "r1", "r2")):
        nodes.append(node("Conv", f"{x} w{number}", f"c{number}", pads=[1] * 4))
        nodes[-1].name = f"layer{number}"
        nodes.append(node("Relu", f"c{number}", f"r{number}" if number < 3 else "y"))
    return save(nodes, weights, opset=opset)


def on_unseen_samples(path):
    """The outputs of the file as its ops define it, in another engine, and those of the float model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = [onnxruntime.InferenceSession(each, options) for each in (path, "model.onnx")]
    inputs = [random(*SHAPE, seed=seed) for seed in range(100, 110)]
    return [np.concatenate([session.run(None, {"x": x})[0] for x in inputs]) for session in sessions]


def rms_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def integer_layers(path):
    return [step.name for step in tw.load(path).explain(random(*SHAPE)).steps if "int" in step.precision]


@pytest.mark.parametrize("opset", [9, 17])
def test_a_loose_bound_quantises_every_layer_in_standard_ops(command, samples, opset):
    status, stdout, _ = command("quantize", chain(opset=opset), samples, "--max-error", "0.1")
    assert status == 0 and "4 of 4 layers in int8" in stdout and "RMS error" in stdout
    written = onnx.load("model.int8.onnx")
    onnx.checker.check_model(written)
    assert [each.domain for each in written.opset_import if each.domain != "com.microsoft"] == [""]
    assert {each.op_type for each in written.graph.node} == {"Conv", "Relu", "QuantizeLinear", "DequantizeLinear"}
    assert 0 < rms_error(*on_unseen_samples("model.int8.onnx")) < 0.1
    assert len(integer_layers("model.int8.onnx")) == 4


def test_only_the_layer_that_hurts_stays_in_float32(command, samples):
    status, stdout, _ = command("quantize", chain(outlier=5000), samples, "-o", "out.onnx", "--max-error", "0.05")
    assert status == 0 and "3 of 4 layers in int8" in stdout and "first: layer2\n" in stdout
    assert rms_error(*on_unseen_samples("out.onnx")) < 0.05


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_channels_of_uneven_sizes_are_balanced(command, samples, groups):
    sizes = np.geomspace(1, 30, 8, dtype=np.float32)
    inverses = np.repeat(1 / sizes.reshape(groups, -1, 1, 1), 8 // groups, axis=0)
    weights = {"sizes": sizes.reshape(8, 1, 1), "w": random(8, 8 // groups, 3, 3) * inverses}
    model = save([node("Mul", "x sizes", "uneven"), node("Conv", "uneven w", group=groups)], weights)
    status, stdout, stderr = command("quantize", model, samples, "--max-error", "0.06")
    assert status == 0 and "1 of 1 layers" in stdout and "with balanced channels" in stderr
    assert rms_error(*on_unseen_samples("model.int8.onnx")) < 0.06


@pytest.mark.parametrize("product", ["MatMul", "Gemm", "transposed"])
def test_the_channels_of_a_matrix_product_are_balanced(command, samples, product):
    sizes = np.geomspace(1, 30, 10, dtype=np.float32)
    weights = random(10, 6) / sizes[:, None]
    nodes = [node("Mul", "x sizes", "uneven"), node("Flatten", "uneven", "rows", axis=3)]
    nodes.append(node("Gemm", "rows w", transB=1) if product == "transposed" else node(product, "rows w"))
    model = save(nodes, {"sizes": sizes, "w": weights.T.copy() if product == "transposed" else weights})
    status, _, stderr = command("quantize", model, samples, "--max-error", "0.06")
    assert status == 0 and "with balanced channels" in stderr
    assert rms_error(*on_unseen_samples("model.int8.onnx")) < 0.06


def test_scores_beside_far_larger_boxes_keep_within_the_bound(command, samples):
    weights = {"w": random(8, 8, 3, 3) / 6, "b": random(4, 8, 1, 1, seed=1), "s": random(5, 8, 1, 1, seed=2) / 4}
    nodes = [
        node("Conv", "x w", "c"),
        node("MaxPool", "c", "pooled", kernel_shape=[2, 2]),
        node("Conv", "pooled b", "offsets"),
        node("Mul", "offsets side", "boxes"),
        node("Conv", "pooled s", "logits"),
        node("Sigmoid", "logits", "scores"),
        node("Concat", "boxes scores", axis=1),
    ]
    model = save(nodes, weights | {"side": np.float32(640)})
    status, stdout, _ = command("quantize", model, samples, "--max-error", "0.05")
    assert status == 0 and "3 of 3 layers" in stdout and "y[:, 4:9]" in stdout
    ours, theirs = on_unseen_samples("model.int8.onnx")
    assert rms_error(ours[:, 4:], theirs[:, 4:]) < 0.05


def test_a_bound_that_cannot_be_met_writes_nothing(command, samples):
    Path("out.onnx").write_text("earlier")
    status, stdout, stderr = command("quantize", chain(), samples, "-o", "out.onnx", "--max-error", "1e-6")
    assert (status, stdout) == (1, "") and "--max-error 1e-06 cannot be met" in stderr
    assert Path("out.onnx").read_text() == "earlier"


def test_what_cannot_be_quantised_is_refused(command, refusal, samples):
    model = chain()
    assert "also an input" in refusal("quantize", model, samples, "-o", model)
    assert "folder that exists" in refusal("quantize", model, samples, "-o", "absent/out.onnx")
    assert "positive number" in refusal("quantize", model, samples, "--max-error", "nan")
    assert "at least 2 samples" in refusal("quantize", model, "samples/0.npy")
    assert command("quantize", model, samples, "--max-error", "1").status == 0
    assert "quantised already" in refusal("quantize", "model.int8.onnx", samples)
    assert "Nothing is gained" in refusal("quantize", save([node("Relu", "x")], {}), samples)
