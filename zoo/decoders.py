"""Decoders and their parts, each as a model's bytes or path with inputs for one step."""

from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from examples.timm_resnet import download
from examples.transcribe import cache_names, model_paths
from tilewright.cli.files.inputs import Feeds
from zoo.deployed import EXPORTS

Workload = tuple[Path | bytes, Feeds]
_TOKENS_SO_FAR = 30


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


def growing_step(beams: int, int8: bool) -> Workload:
    """whisper-tiny as Optimum exports it, in one file for the first step and the later ones."""
    feeds = {
        "input_ids": np.full((beams, 1), 400, np.int64),
        "encoder_hidden_states": _normal(beams, 1500, 384),
        "use_cache_branch": np.array([True]),
    }
    for source, tokens in (("decoder", _TOKENS_SO_FAR), ("encoder", 1500)):
        feeds |= {f"past_key_values.{name}": _normal(beams, 6, tokens, 64) for name in cache_names(source)}
    return model_paths(int8)[1], feeds


def static_step(beams: int, int8: bool) -> Workload:
    """whisper-tiny in sherpa-onnx's form."""
    feeds = {"tokens": np.full((beams, 1), 400, np.int64), "offset": np.array([_TOKENS_SO_FAR], np.int64)}
    for prefix, places in (("", 448), ("cross_", 1500)):
        feeds |= {prefix + name: _normal(4, beams, places, 384) for name in ("keys", "values")}
    return _static_decoder(int8), feeds


def _static_decoder(int8: bool) -> Path:
    """The export is kept, since it takes a while."""
    path = EXPORTS / f"whisper_tiny_static{'.int8' if int8 else ''}.onnx"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        if int8:
            from onnxruntime.quantization import QuantType, quantize_dynamic

            quantize_dynamic(_static_decoder(False), unfinished, ["MatMul"], weight_type=QuantType.QInt8)
        else:
            from zoo.static_whisper import export  # Importing torch takes seconds.

            export(download("openai/whisper-tiny", "model.safetensors"), unfinished)
        unfinished.replace(path)
    return path


def one_query(heads: int, shared_heads: int, keys: int, depth: int) -> Workload:
    """The standard's Attention."""
    feeds = {"q": _normal(1, heads, 1, depth)} | {name: _normal(1, shared_heads, keys, depth) for name in "kv"}
    return _serialized([helper.make_node("Attention", list(feeds), ["y"])], feeds, {}), feeds


def four_bit_product(depth: int, columns: int, accuracy_level: int) -> Workload:
    """One row times weights in blocks of 32, as ONNX Runtime's builder of decoders writes them."""
    constants = {
        "levels": np.random.default_rng(0).integers(0, 256, (columns, depth // 32, 16), np.uint8),
        "scales": _normal(columns, depth // 32) / 64,
    }
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32, "accuracy_level": accuracy_level}
    feeds = {"x": _normal(1, depth)}
    node = helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes)
    return _serialized([node], feeds, constants), feeds


def four_bit(source: bytes, op_types: tuple[str, ...]) -> bytes:
    """The model with 4-bit weights for these ops, by ONNX Runtime's own quantiser."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # For int4 the quantiser would raise the opset without converting the nodes.
    model = onnx.version_converter.convert_version(onnx.load_from_string(source), 21)
    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, op_types_to_quantize=op_types)
    quantiser.process()
    return bytes(quantiser.model.model.SerializeToString())


def _serialized(nodes: list[onnx.NodeProto], feeds: Feeds, constants: dict[str, np.ndarray]) -> bytes:
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in feeds.items()]
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "step", inputs, [helper.make_empty_tensor_value_info("y")], weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())
