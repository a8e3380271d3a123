"""Transformers as torch exports them, and as ONNX Runtime's optimisers rewrite them. Each attention is one step."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.models import onnx_runtime, steps
from tests.reference import assert_close, random

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = {"input_ids": np.arange(42).reshape(2, 21), "attention_mask": (np.arange(21) < [[21], [9]]).astype(np.int64)}
IMAGE = {"pixel_values": random(2, 3, 32, 32)}
ARCHITECTURES = {
    "bert": (TEXT, {"vocab_size": 50, "intermediate_size": 32, **SIZES}),
    "gpt2": (TEXT, {"vocab_size": 50, "use_cache": False, **SIZES}),
    "vit": (IMAGE, {"image_size": 32, "patch_size": 8, "intermediate_size": 32, **SIZES}),
    "swin": (IMAGE, {"image_size": 32, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 4}),
}


class LastStates(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs))).last_hidden_state


def export(path, architecture, attention):
    feeds, sizes = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = LastStates(transformers.AutoModel.from_config(config, attn_implementation=attention), list(feeds)).eval()
    for weights in model.parameters():  # Else the biases would be 0, and the attention nearly uniform.
        weights.data += torch.randn_like(weights) / 5
    axes = {name: {0: "batch", 1: "tokens"} if feeds is TEXT else {0: "batch"} for name in feeds}
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(model, inputs, path, input_names=list(feeds), dynamic_axes=axes, opset_version=17, dynamo=False)
    return feeds


def check(path, feeds, expected):
    model = tw.load(path)
    assert_close(model(*feeds.values()), *expected.values(), 1e-4)
    assert [step.count("MatMul") for step in steps(model, *feeds.values()) if "SoftMax" in step] == [2, 2]


@pytest.mark.parametrize(("architecture", "attention"), [("gpt2", "sdpa"), ("swin", "eager")])
def test_an_exported_model(tmp_path, architecture, attention):
    feeds = export(path := tmp_path / "model.onnx", architecture, attention)
    check(path, feeds, onnx_runtime(onnx.load(path), feeds))


@pytest.mark.parametrize(("architecture", "attention"), [("bert", "eager"), ("vit", "sdpa")])
def test_an_encoder_before_and_after_each_optimiser(tmp_path, architecture, attention):
    from onnxruntime.transformers.optimizer import optimize_model

    plain, extended, fused = (str(tmp_path / f"{name}.onnx") for name in ("plain", "extended", "fused"))
    feeds = export(plain, architecture, attention)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = extended
    onnxruntime.InferenceSession(plain, options)
    optimize_model(plain, architecture, num_heads=2, hidden_size=32, opt_level=0).save_model_to_file(fused)
    for path in (plain, extended, fused):
        model = onnx.load(path)
        assert any(each.domain == "com.microsoft" for each in model.graph.node) == (path != plain)
        check(path, feeds, onnx_runtime(model, feeds))
