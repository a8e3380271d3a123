"""Small models with random weights, whose inputs and outputs are those that the libraries of `libraries.py` expect."""

import json

import numpy as np
from onnx import TensorProto, helper

from tests.models import build, node
from tests.onnxruntime.libraries import SENTENCES
from tests.reference import random


def save(path, nodes, inputs, outputs, weights, input_type=TensorProto.FLOAT):
    """`inputs` and `outputs` give shapes by name."""
    model = build(nodes, {}, weights, outputs="")
    model.graph.input.extend(helper.make_tensor_value_info(name, input_type, dims) for name, dims in inputs.items())
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, outputs[name]) for name in outputs)
    path.write_bytes(model.SerializeToString())


def filters(*shape):
    return random(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def write_text_encoder(folder):
    """One layer of a BERT, as ONNX Runtime's optimiser leaves it, with its tokenizer and configuration."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", *sorted(set(" ".join(SENTENCES).split()))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 16, "pad_token": "[PAD]"}))
    (folder / "config.json").write_text(json.dumps({"model_type": "bert", "hidden_size": 32, "pad_token_id": 0}))
    nodes = [
        node("Cast", "input_ids", "ids", to=TensorProto.INT32),
        node("Cast", "attention_mask", "mask", to=TensorProto.INT32),
        node("com.microsoft.EmbedLayerNormalization", "ids _ words places _ g b mask", "x lengths"),
        node("com.microsoft.Attention", "x w c lengths", "mixed", num_heads=2),
        node("com.microsoft.SkipLayerNormalization", "mixed x g b", "last_hidden_state"),
    ]
    weights = {"words": random(len(words), 32), "places": random(16, 32), "w": filters(32, 96), "c": random(96)}
    weights |= {"g": random(32), "b": random(32, seed=1)}
    inputs = dict.fromkeys(["input_ids", "attention_mask"], ["batch_size", "sequence_length"])
    outputs = {"last_hidden_state": ["batch_size", "sequence_length", 32]}
    save(folder / "model.onnx", nodes, inputs, outputs, weights, TensorProto.INT64)


def write_face_models(folder):
    """A detector with SCRFD's nine outputs, and a recogniser with ArcFace's input."""
    nodes, outputs, weights = [], {}, {}
    for name, width in (("score", 1), ("box", 4), ("landmarks", 10)):
        for stride in (8, 16, 32):
            out = f"{name}{stride}"
            nodes += [
                node("Conv", f"x {out}.w", f"{out}.map", strides=[stride] * 2),
                node("Transpose", f"{out}.map", f"{out}.pixels", perm=[2, 3, 0, 1]),
                node("Reshape", f"{out}.pixels {name}.shape", f"{out}.anchors"),
                node("Sigmoid", f"{out}.anchors", out),
            ]
            weights |= {f"{out}.w": filters(2 * width, 3, stride, stride), f"{name}.shape": [-1, width]}
            outputs[out] = [None, width]
    save(folder / "detector.onnx", nodes, {"x": [1, 3, "?", "?"]}, outputs, weights)
    nodes = [node("Conv", "x w", "c", strides=[16, 16]), node("Flatten", "c", "f"), node("Gemm", "f m", transB=1)]
    weights = {"w": filters(8, 3, 16, 16), "m": filters(64, 8 * 49)}
    save(folder / "recogniser.onnx", nodes, {"x": [None, 3, 112, 112]}, {"y": [1, 64]}, weights)


def write_segmenter(folder):
    """One level of a U-Net, at the size that rembg gives U2-Net."""
    nodes = [
        node("Conv", "x w", "small", strides=[2, 2], pads=[1] * 4),
        node("Resize", "small _ twice", "large", mode="linear"),
        node("Concat", "large x", "both", axis=1),
        node("Conv", "both v", "logits"),
        node("Sigmoid", "logits"),
    ]
    weights = {"w": filters(5, 3, 3, 3), "v": filters(1, 8, 1, 1), "twice": np.float32([1, 1, 2, 2])}
    save(folder / "segmenter.onnx", nodes, {"x": [1, 3, 320, 320]}, {"y": [1, 1, 320, 320]}, weights)
