"""`tilewright quantize` writes a standard file that keeps within its bound."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tilewright as tw
from tests.models import build, either, node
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


def quantise_and_check(command, samples, nodes, constants, outputs="y", opset=19, functions=()):
    """Quantise a model, check the file in full, and give each output's error in ONNX Runtime as users run it."""
    model = build(nodes, {"x": random(*SHAPE)}, constants, outputs, opset, fixed=True)
    if model.graph.output[0].name == "x":
        model.graph.output[0].CopyFrom(model.graph.input[0])
    model.functions.extend(functions)
    model.opset_import.extend(helper.make_opsetid(function.domain, 1) for function in functions)
    onnx.save(onnx.shape_inference.infer_shapes(model), "model.onnx")
    status, stdout, stderr = command("quantize", "model.onnx", samples, "--max-error", "0.1")
    assert status == 0 and "Kept" not in stdout, stderr
    onnx.checker.check_model("model.int8.onnx", full_check=True)
    feeds = {"x": random(*SHAPE, seed=100)}
    ours, theirs = (onnxruntime.InferenceSession(path).run(None, feeds) for path in ("model.int8.onnx", "model.onnx"))
    return list(map(rms_error, ours, theirs))


def peaked_weights(*shape):
    """A matrix with one large weight in each filter, so that ONNX Runtime's 8-bit sums hardly saturate without VNNI."""
    weights = random(*shape).clip(-2, 2)
    return weights + np.eye(*shape, dtype=np.float32) * 6


ROWS = node("Flatten", "x", "rows", axis=3)


@pytest.mark.parametrize(("shape", "beta"), [((10,), 3.0), ((), 1.0), ((1,), 0.5), ((1, 10), 1.0)])
def test_a_gemm_may_scale_and_broadcast_its_bias(command, samples, shape, beta):
    constants = {"w": peaked_weights(10, 10), "b": np.full(shape, 4, np.float32)}
    (error,) = quantise_and_check(command, samples, [ROWS, node("Gemm", "rows w b", beta=beta)], constants)
    assert 0 < error < 0.1


def test_a_bias_for_each_row_keeps_only_its_own_layer_in_float32(command, samples):
    nodes = [ROWS, node("Gemm", "rows w b", "g"), node("MatMul", "g w")]
    (error,) = quantise_and_check(command, samples, nodes, {"w": peaked_weights(10, 10), "b": random(80, 1)})
    assert 0 < error < 0.1


def test_weights_that_are_shared_are_rounded_for_each_use(command, samples):
    nodes = [ROWS, node("Gemm", "rows w b", "g", transB=1), node("Gemm", "g w b")]
    nodes.append(node("ArgMax", "x", "places", axis=3))
    nodes.append(node("Gather", "w places", "embedded"))
    weights = peaked_weights(10, 10) * np.geomspace(1, 1.5, 10, dtype=np.float32)
    error, of_embedding = quantise_and_check(command, samples, nodes, {"w": weights, "b": random(10)}, "y embedded")
    assert error < 0.1 and of_embedding == 0


def test_an_output_that_a_layer_reads_is_not_rounded(command, samples):
    nodes = [node("Relu", "x", "r"), node("Conv", "r w _", "c"), node("Conv", "x w")]
    errors = quantise_and_check(command, samples, nodes, {"w": random(8, 8, 3, 3)}, "x r c y")
    assert errors[:2] == [0, 0] and 0 < min(errors[2:]) <= max(errors) < 0.1


def test_the_nodes_that_a_branch_reads_come_before_it(command, samples):
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Conv", "r w", "d")]
    nodes += [node("ReduceMax", "x", "peak", keepdims=0), node("Cast", "peak", "k", to=onnx.TensorProto.BOOL)]
    nodes.append(either("k", node("Neg", "d", "a"), node("Abs", "d", "b")))
    assert quantise_and_check(command, samples, nodes, {"w": random(8, 8, 3, 3)})[0] < 0.1


def test_a_tensor_may_have_the_name_of_another_ones_scale(command, samples):
    nodes = [node("Conv", "x w", "c"), node("Mul", "c x_scale", "m"), node("Add", "m w_scale")]
    constants = {"w": random(8, 8, 3, 3), "x_scale": random(8, 1, 1), "w_scale": random(8, 1, 1, seed=1)}
    assert quantise_and_check(command, samples, nodes, constants)[0] < 0.1


def test_local_functions_of_an_old_opset_are_quantised(command, samples):
    block = helper.make_function(
        "own", "Block", ["a", "k"], ["y"], [node("Conv", "a k")], [helper.make_opsetid("", 11)]
    )
    nodes = [node("own.Block", "x w")]
    assert 0 < quantise_and_check(command, samples, nodes, {"w": random(8, 8, 3, 3)}, "y", 11, [block])[0] < 0.1


@pytest.mark.parametrize("number", [1, 6])
def test_a_sample_with_nan_is_named_and_left_out(command, samples, number):
    np.save(f"samples/{number}.npy", np.full(SHAPE, np.nan, np.float32))
    status, stdout, stderr = command("quantize", chain(), samples, "--max-error", "0.1")
    assert status == 0 and "4 of 4 layers" in stdout and f"{number}.npy: it holds NaN" in stderr


@pytest.mark.filterwarnings("error")
def test_a_compiled_file_is_quantised_as_its_float32_model(command, samples):
    model = save([node("Conv", "x w")], {"w": random(8, 8, 3, 3)})
    tw.load(model, precision="fast").save("fast.tw", {"x": SHAPE})
    for path in (model, "fast.tw"):
        assert command("quantize", path, samples, "--max-error", "0.1").status == 0
    assert rms_error(*on_unseen_samples("fast.int8.onnx")) == rms_error(*on_unseen_samples("model.int8.onnx")) < 0.1
