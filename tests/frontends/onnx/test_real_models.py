"""Whole networks, as benchmarks define them and as applications ship them, against ONNX Runtime."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.models import onnx_runtime
from tests.reference import assert_close, random
from tilewright.cli.measuring.accuracy import judge, largest_difference
from tilewright.cli.measuring.float64 import Float64Model
from zoo import suite
from zoo.network import Network
from zoo.shipped import MissingModelError, model_path

PROMISED = 1e-4
LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512".split()


def compare(source, model, inputs):
    """Assert that all outputs are ONNX Runtime's, and return them."""
    results = model.run(inputs)
    for name, expected in onnx_runtime(source, inputs).items():
        assert results[name].dtype == expected.dtype, name
        assert np.isfinite(expected).all() and expected.any(), f"{name} would test nothing"
        assert_close(results[name], expected, PROMISED)
    return results


def with_logits(source):
    """The model with the input of its last Softmax or Sigmoid as an output too, since those hide errors."""
    for last in [each for each in source.graph.node[-3:] if each.op_type in ("Softmax", "Sigmoid")][-1:]:
        source.graph.output.append(onnx.helper.make_empty_tensor_value_info(last.input[0]))
    return source


def shipped(name, file=None):
    try:
        path = model_path(name).with_name(file) if file else model_path(name)
    except MissingModelError as error:
        pytest.skip(str(error))
    if not path.is_file():
        pytest.skip(f"This version of the package has no {file}.")
    source = with_logits(onnx.load(path))
    return source, tw.load(path, outputs=[value.name for value in source.graph.output])


@pytest.mark.parametrize("name", suite.MODELS)
def test_an_architecture_of_the_benchmark(name):
    net = Network(("batch", 3, "height", "width"))
    data = net.serialize(suite.MODELS[name][1](net))
    source, model = onnx.load_from_string(data), tw.load(data)
    # A U-Net's skips join only maps that halve evenly.
    for shape in [(1, 3, 64, 64), (2, 3, 32, 48) if name == "unet" else (2, 3, 37, 45)]:
        compare(source, model, {net.INPUT: random(*shape)})


def with_random_weights(source):
    """The light models fill their weights with one number. Draw them so that every layer keeps about unit variance."""
    graph, generator = source.graph, np.random.default_rng(0)
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    readers = {name: (each.op_type, number) for each in graph.node for number, name in enumerate(each.input)}
    shapes = {name: value.shape for name, value in given.items() if value.dtype.kind == "f" and name in readers}
    for fill in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shapes[fill.output[0]] = tuple(given.pop(fill.input[0]))
        graph.node.remove(fill)
    for name, shape in shapes.items():
        values = generator.random(shape, np.float32)
        if values.ndim > 1:
            values -= 0.5
            values *= math.sqrt(24 / math.prod([size for size in shape if size > 1][1:]))
        elif readers[name] in [("BatchNormalization", 1), ("BatchNormalization", 4), ("Unsqueeze", 0)]:
            values += 0.5
        else:
            values = (values - 0.5) / 4
        given[name] = values
    used = {name for each in graph.node for name in each.input}
    weights = [numpy_helper.from_array(value, name) for name, value in given.items() if name in used]
    inputs = [value for value in graph.input if value.name in used.difference(given)]
    graph = onnx.helper.make_graph(graph.node, graph.name, inputs, graph.output, weights)
    return onnx.helper.make_model(graph, opset_imports=source.opset_import, ir_version=9)


@pytest.mark.parametrize("name", LIGHT)
def test_a_classic_network_of_the_onnx_package(name):
    path = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"
    source = with_logits(with_random_weights(onnx.load(path)))
    model = tw.load(source.SerializeToString())
    compare(source, model, {info.name: random(*info.shape) for info in model.inputs})


def page(batch, height, width):
    """Rows of dark strokes on paper, from -1 to 1. Pure noise would leave a text detector's output all but zero."""
    strokes = random(batch, 1, -(-height // 4), -(-width // 2)).repeat(4, 2).repeat(2, 3)[:, :, :height, :width] > 0.3
    is_text = (np.arange(height) % 48 // 16 == 1)[:, None]
    return np.where(strokes & is_text, np.float32(-0.9), np.float32(0.9)) + random(batch, 3, height, width) / 32


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("ocr_detector", [(1, 96, 160), (2, 64, 32), (1, 224, 288)]),
        ("ocr_classifier", [(1, 48, 192), (3, 48, 101)]),
        ("ocr_recogniser", [(1, 48, 320), (2, 48, 77), (1, 48, 16)]),
    ],
)
def test_rapidocr(name, sizes):
    source, model = shipped(name)
    for size in sizes:
        compare(source, model, {"x": page(*size)})


def test_magika():
    source, model = shipped("magika")
    text = np.frombuffer(Path(__file__).read_bytes()[:2048], np.uint8)
    noise = np.random.default_rng(0).integers(0, 257, (2, 2048))
    for rows in ([text], [text[::-1], *noise]):
        compare(source, model, {"bytes": np.array(rows, np.int32)})


def hum(batch, samples, rate):
    """Something like a vowel, so that a voice detector's output is not flat."""
    phase = 2 * np.pi * 140 / rate * np.arange(samples)
    tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
    return (tone / 5 + random(batch, samples) / 100).astype(np.float32)


@pytest.mark.parametrize(
    ("file", "rates"), [("silero_vad.onnx", [16000, 8000, 16000]), ("silero_vad_16k_op15.onnx", [16000])]
)
def test_silero_carries_its_state_from_chunk_to_chunk(file, rates):
    source, model = shipped("silero", file)
    for batch, rate in [(batch, rate) for rate in rates for batch in (1, 3)]:
        state = np.zeros((2, batch, 128), np.float32)
        for chunk in np.split(hum(batch, 2 * 576 * rate // 16000, rate), 2, axis=1):
            state = compare(source, model, {"input": chunk, "state": state, "sr": np.array(rate)})["stateN"]


def test_silero_on_whole_sequences():
    source, model = shipped("silero", "silero_vad_16k_sequence.onnx")
    for chunks in (1, 40):
        states = {"h": random(1, 1, 128) / 4, "c": random(1, 1, 128, seed=1)}
        compare(source, model, {"input": hum(1, chunks * 576, 16000).reshape(chunks, 576), **states})


def test_piper():
    source, model = shipped("piper")
    # "Hello world." in the voice's phonemes, each followed by the blank.
    sentence = [
        1,
        *(n for phoneme in (20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 10) for n in (0, phoneme)),
    ]
    for ids in ([*sentence, 0, 2], [*sentence[:13], 0, 2]):
        # Scales of 0 turn the noise off.
        inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
        ours, theirs = model.run(inputs)["output"], onnx_runtime(source, inputs)["output"]
        assert ours.shape == theirs.shape
        # The difference is at least 60 dB below the speech.
        assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
        if largest_difference([ours], [theirs]).relative > PROMISED:
            verdict = judge([ours], [theirs], [Float64Model(model_path("piper")).run(inputs)["output"]])
            assert verdict.is_acceptable, verdict
