"""Has ONNX Runtime's tools prepare a float model, and write it in the QDQ form."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from tilewright.cli.quantising.calibration import Calibrated
from tilewright.cli.quantising.sites import PRODUCTS, Layer, Site, count_uses, find_sites
from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.ordering import needed_nodes

# ONNX Runtime reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime
from onnxruntime import quantization

# The first opset with a scale for each filter.
_LEAST_OPSET = 13
_ERRORS_ONLY = 3
# The quantiser names a tensor's constants by these endings, without asking whether the names are free.
_CONSTANT_ENDINGS = ("_scale", "_zero_point")


def prepared(source: Path | bytes) -> onnx.ModelProto:
    """The model with its constants and batch norms folded, and with a name of its own for each node."""
    with _peer_at_work(), tempfile.TemporaryDirectory() as folder:
        model = onnx.load(source, format="protobuf") if isinstance(source, Path) else onnx.load_from_string(source)
        _fix_defaults(model)
        if model.functions:
            # The version converter would drop them.
            model = inliner.inline_local_functions(model)
        if any(each.domain in ("", "ai.onnx") and each.version < _LEAST_OPSET for each in model.opset_import):
            model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
        options = onnxruntime.SessionOptions()
        # This level writes only standard ops.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.log_severity_level = _ERRORS_ONLY
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        folded = onnx.load(options.optimized_model_filepath)
    # The saved model lists every domain that ONNX Runtime knows.
    del folded.opset_import[:]
    folded.opset_import.extend(model.opset_import)
    names = Counter(node.name for node in folded.graph.node)
    for node in folded.graph.node:
        if not node.name or names[node.name] > 1:
            node.name = f"{node.op_type} {node.output[0]}"
    _give_sites_own_tensors(folded)
    return folded


def _fix_defaults(model: onnx.ModelProto) -> None:
    """Make constants of the initializers that are listed as inputs too, as older exporters list all weights."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    least_version = helper.find_min_ir_version_for([helper.make_opsetid("", _LEAST_OPSET)])
    model.ir_version = max(model.ir_version, least_version)


def _give_sites_own_tensors(model: onnx.ModelProto) -> None:
    """Put an Identity before the layers whose tensor is an output, which must not be rounded, or has an unfit name."""
    graph = model.graph
    outputs = {value.name for value in graph.output}
    names = _tensor_names(graph)
    nodes = {node.name: node for node in graph.node}
    for site in find_sites(model):
        if site.tensor in outputs or _would_clash(site.tensor, names):
            tensor = f"{site.tensor}/for layers"
            graph.node.append(helper.make_node("Identity", [site.tensor], [tensor], tensor))
            for layer in site.layers:
                nodes[layer.name].input[0] = tensor
    _sort(graph)


def _tensor_names(graph: onnx.GraphProto) -> set[str]:
    given = {value.name for value in (*graph.input, *graph.initializer)}
    return given.union(*(node.output for node in graph.node))


def _would_clash(tensor: str, names: Collection[str]) -> bool:
    return any(tensor + ending in names for ending in _CONSTANT_ENDINGS)


def _sort(graph: onnx.GraphProto) -> None:
    """Put the nodes in running order. The quantiser's own sort overlooks what branches and loops read."""
    ordered = needed_nodes(graph.node, [value.name for value in graph.output])
    del graph.node[:]
    graph.node.extend(ordered)


def quantised(calibrated: Calibrated, sites: Sequence[Site]) -> bytes:
    """The model with uint8 tensors at the `sites`, and int8 weights with a scale for each filter."""
    model = calibrated.model
    ranges = {site.tensor: calibrated.ranges[site.tensor] for site in sites}
    limits = {name: (np.array(each.low, np.float32), np.array(each.high, np.float32)) for name, each in ranges.items()}
    layers = [layer for site in sites for layer in site.layers]
    pools = _pools_before(model, sites)
    limits |= {pool.input[0]: limits[pool.output[0]] for pool in pools}
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _give_layers_own_constants(copy.graph, layers)
    # The tool rounds only tensors whose type is stated.
    stated = {value.name for value in (*copy.graph.input, *copy.graph.output, *copy.graph.value_info)}
    for name in limits.keys() - stated:
        copy.graph.value_info.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    with _peer_at_work():
        quantiser = quantization.QDQQuantizer(
            copy,
            per_channel=True,
            reduce_range=False,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=quantization.TensorsData(quantization.CalibrationMethod.MinMax, limits),
            nodes_to_quantize=[*(layer.name for layer in layers), *(pool.name for pool in pools)],
            nodes_to_exclude=[],
            op_types_to_quantize=[*PRODUCTS, "MaxPool"],
            extra_options={"OpTypesToExcludeOutputQuantization": list(PRODUCTS), "ForceQuantizeNoInputCheck": True},
        )
        result = quantiser.quantize_model()
        _sort(result.graph)
        return bytes(result.SerializeToString())


def _give_layers_own_constants(graph: onnx.GraphProto, layers: Sequence[Layer]) -> None:
    """The quantiser rounds a constant for all its readers, along one axis. So the layers read copies.

    It also takes only a bias with one value for each filter, and loses a Gemm's `beta`.
    """
    nodes = {node.name: node for node in graph.node}
    copied = set()
    for layer in layers:
        node = nodes[layer.name]
        node.input[1] = f"{layer.weights.name}/axis {layer.filter_axis}"
        if node.input[1] not in copied:
            copied.add(node.input[1])
            graph.initializer.append(layer.weights)
            graph.initializer[-1].name = node.input[1]
        del node.input[2:]
        if layer.bias is not None:
            node.input.append(f"{layer.name}/whole bias")
            graph.initializer.append(numpy_helper.from_array(layer.bias, node.input[2]))
        for attribute in node.attribute:
            if attribute.name == "beta":
                attribute.f = 1


def _pools_before(model: onnx.ModelProto, sites: Sequence[Site]) -> list[onnx.NodeProto]:
    """The max pools that alone read their input, and feed a site. Rounding before one gives the same, in less time."""
    uses = count_uses(model)
    tensors = {site.tensor for site in sites}
    pools = [node for node in model.graph.node if node.op_type == "MaxPool" and len(node.output) == 1]
    names = _tensor_names(model.graph)
    return [
        pool
        for pool in pools
        if pool.output[0] in tensors and uses[pool.input[0]] == 1 and not _would_clash(pool.input[0], names)
    ]


@contextmanager
def _peer_at_work() -> Iterator[None]:
    """Silence the tools' advice, which they give on the root logger, and word their failures."""
    logging.disable(logging.WARNING)
    try:
        yield
    # They raise many kinds of exception, with no common base.
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime's quantiser cannot take this model: {error}") from error
    finally:
        logging.disable(logging.NOTSET)
