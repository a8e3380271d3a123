"""The float ops that ONNX Runtime's optimisers write, each against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.models import build, check, load, node, onnx_runtime, steps
from tests.reference import assert_close, random

TOKENS = random(2, 5, 12)
VECTORS = {"g": random(12, seed=1), "b": random(12, seed=2), "c": random(12, seed=3)}
PADDING = np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]], np.int32)
MASKS = {
    "ends": np.array([3, 5], np.int32),
    "ends and starts": np.array([4, 5, 1, 0], np.int32),
    "keys": PADDING,
    "pairs": (random(2, 5, 5) > 0).astype(np.int32),
}


def microsoft(kind, inputs, outputs="y", **attributes):
    return [node(f"com.microsoft.{kind}", inputs, outputs, **attributes)]


@pytest.mark.parametrize(
    ("kind", "inputs"), [("Gelu", "x"), ("BiasGelu", "x b"), ("FastGelu", "x"), ("FastGelu", "x b"), ("QuickGelu", "x")]
)
def test_gelus(kind, inputs):
    check(microsoft(kind, inputs), {"x": TOKENS * 3}, VECTORS)


@pytest.mark.parametrize(
    ("inputs", "activation", "parameters"),
    [("x w b z", "Relu", None), ("x w", "Clip", [-0.5, 2.0]), ("x w b", "HardSigmoid", [0.3, 0.4])],
)
def test_a_fused_convolution_is_one_step(inputs, activation, parameters):
    feeds = {"x": random(1, 4, 6, 6), "z": random(1, 12, 6, 6)}
    nodes = microsoft("FusedConv", inputs, pads=[1] * 4, activation=activation, activation_params=parameters)
    model = check(nodes, feeds, {"w": random(12, 4, 3, 3), **VECTORS})
    assert len(steps(model, *feeds.values())) == 1


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation": "LeakyRelu", "activation_alpha": 0.2, "alpha": 0.5},
        {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 1.2},
    ],
)
def test_a_fused_gemm(attributes):
    check(microsoft("FusedGemm", "x w b", transB=1, **attributes), {"x": TOKENS[0]}, {"w": random(12, 12), **VECTORS})


@pytest.mark.parametrize("flags", ["", "transA", "transB transBatchB", "transBatchA transA transBatchB"])
def test_a_fused_product_takes_its_transposes(flags):
    feeds = {"a": random(3, 3, 3, 3), "b": random(3, 3, 3, 3, seed=1)}
    check(microsoft("FusedMatMul", "a b", alpha=0.25, **dict.fromkeys(flags.split(), 1)), feeds)


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("SkipLayerNormalization", "x skip g b c"),
        ("SkipLayerNormalization", "x skip g"),
        ("SkipSimplifiedLayerNormalization", "x skip g c"),
    ],
)
def test_a_norm_with_a_residual(kind, inputs):
    nodes = microsoft(kind, inputs, "y mean deviation sum", epsilon=0.1)
    check(nodes, {"x": TOKENS, "skip": random(1, 5, 12, seed=4)}, VECTORS, "y sum")


def test_the_statistics_of_a_norm_with_a_residual():
    nodes = microsoft("SkipLayerNormalization", "x x g", "y mean inverse", epsilon=0.5)
    mean, inverse = load(nodes, {"x": TOKENS}, VECTORS, "mean inverse")(TOKENS)
    assert_close(mean, 2 * TOKENS.mean(-1, keepdims=True))
    assert_close(inverse, (4 * TOKENS.var(-1, keepdims=True) + 0.5) ** -0.5)


def test_the_simplified_norm_of_the_default_domain():
    check([node("SimplifiedLayerNormalization", "x g", epsilon=0.1)], {"x": TOKENS}, VECTORS)


@pytest.mark.parametrize("inputs", ["ids segments w p s g b mask", "ids _ w p _ g b _ segments"])
def test_embeddings(inputs):
    feeds = {"ids": np.arange(10, dtype=np.int32).reshape(2, 5), "segments": 1 - PADDING, "mask": PADDING}
    tables = {"w": random(10, 12), "p": random(7, 12, seed=1), "s": random(2, 12, seed=2)}
    check(microsoft("EmbedLayerNormalization", inputs, "y n sum"), feeds, tables | VECTORS, "y n sum")


@pytest.mark.parametrize("mask", MASKS)
def test_attention_takes_each_form_of_mask(mask):
    # A row that is wholly masked has scores near the filler, which leaves them few digits.
    nodes = microsoft("Attention", "x w b mask", num_heads=3, mask_filter_value=-50.0)
    check(nodes, {"x": TOKENS, "mask": MASKS[mask]}, {"w": random(12, 36) / 3, "b": random(36)})


def test_attention_with_unequal_widths_and_a_bias_of_scores():
    nodes = microsoft("Attention", "x w b _ _ bias", num_heads=2, qkv_hidden_sizes=[8, 8, 14], scale=0.2)
    check(nodes, {"x": TOKENS, "bias": random(1, 2, 5, 5)}, {"w": random(12, 30) / 3, "b": random(30)})


def test_causal_attention_with_a_past():
    nodes = microsoft("Attention", "x w b mask past", "y present", num_heads=3, unidirectional=1)
    mask = np.array([[0, 1, 1, 1, 1, 1, 1], [1] * 7], np.int32)
    feeds = {"x": TOKENS, "mask": mask, "past": random(2, 2, 3, 2, 4)}
    check(nodes, feeds, {"w": random(12, 36) / 3, "b": random(36)}, "y present")


@pytest.mark.parametrize(
    ("inputs", "outputs", "attributes"),
    [
        ("q k v b mask scores", "y", {"mask_filter_value": -50.0}),
        ("q k v", "y", {"unidirectional": 1}),
        ("q k v b _ _ past_k past_v", "y present_k present_v", {"unidirectional": 1}),
        ("q past_k past_v b", "y", {}),
        ("q past_k past_v b", "y", {"unidirectional": 1}),
    ],
)
def test_multi_head_attention(inputs, outputs, attributes):
    feeds = {name: random(2, 5, 12, seed=seed) for seed, name in enumerate("qkv")}
    feeds |= {"past_k": random(2, 3, 7, 4), "past_v": random(2, 3, 7, 4, seed=1)}
    feeds |= {"mask": PADDING, "scores": random(2, 1, 5, 5)}
    nodes = microsoft("MultiHeadAttention", inputs, outputs, num_heads=3, **attributes)
    check(nodes, feeds, {"b": random(36)}, outputs)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        (microsoft("GroupQueryAttention", "x", k_quant_type="PER_TENSOR"), "quantised.* Build the model with a plain"),
        (microsoft("FusedGemm", "x g", activation="Odd"), "'Odd' .* Use the model from before"),
        (microsoft("nchwc.ReorderInput", "x"), "memory layout of one CPU. Use the original model"),
    ],
)
def test_a_refusal_gives_the_next_step(nodes, words):
    with pytest.raises(tw.UnsupportedError, match=words):
        load(nodes, {"x": TOKENS}, VECTORS)


def test_a_mask_of_the_wrong_shape_is_refused():
    feeds = {"x": TOKENS, "mask": PADDING[:, :4]}
    model = load(microsoft("MultiHeadAttention", "x x x _ mask", num_heads=3), feeds)
    with pytest.raises(tw.InvalidArgumentError, match=r"the mask has shape \(2, 4\)"):
        model.run(feeds)


def test_a_file_saved_at_the_extended_level_loads(tmp_path):
    nodes = [node("Conv", "x w", "a"), node("LeakyRelu", "a", "r"), node("Flatten", "r", "f")]
    nodes += [node("Gemm", "f m g", "p"), node("Tanh", "p", "t"), node("Transpose", "t", "u", perm=[1, 0])]
    feeds, weights = {"x": random(2, 4, 3, 3)}, {"w": random(12, 4, 3, 3) / 6, "m": random(12, 12) / 3}
    source = build([*nodes, node("MatMul", "u f")], feeds, weights | VECTORS)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    assert {"FusedConv", "FusedGemm"} <= {each.op_type for each in onnx.load(path).graph.node}
    assert_close(tw.load(path)(feeds["x"]), onnx_runtime(source, feeds)["y"])
