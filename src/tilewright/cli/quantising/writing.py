"""Has ONNX Runtime's tools prepare a float model, and write it in the QDQ form."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from tilewright.cli.quantising.calibration import Calibrated
from tilewright.cli.quantising.sites import PRODUCTS, Site, count_uses
from tilewright.errors import UnsupportedError

# The first opset with a scale for each filter.
_LEAST_OPSET = 13
_ERRORS_ONLY = 3


def prepared(source: Path | bytes) -> onnx.ModelProto:
    """The model with its constants and batch norms folded, and with a name of its own for each node."""
    with _peer_at_work(), tempfile.TemporaryDirectory() as folder:
        model = onnx.load(source, format="protobuf") if isinstance(source, Path) else onnx.load_from_string(source)
        _fix_defaults(model)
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
    return folded


def _fix_defaults(model: onnx.ModelProto) -> None:
    """Make constants of the initializers that are listed as inputs too, as older exporters list all weights."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    least_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", _LEAST_OPSET)])
    model.ir_version = max(model.ir_version, least_version)


def quantised(calibrated: Calibrated, sites: Sequence[Site]) -> bytes:
    """The model with uint8 tensors at the `sites`, and int8 weights with a scale for each filter."""
    model = calibrated.model
    ranges = {site.tensor: calibrated.ranges[site.tensor] for site in sites}
    limits = {name: (np.array(each.low, np.float32), np.array(each.high, np.float32)) for name, each in ranges.items()}
    layers = [layer.name for site in sites for layer in site.layers]
    pools = _pools_before(model, sites)
    limits |= {pool.input[0]: limits[pool.output[0]] for pool in pools}
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    # The tool rounds only tensors whose type is stated.
    stated = {value.name for value in (*copy.graph.input, *copy.graph.output, *copy.graph.value_info)}
    for name in limits.keys() - stated:
        copy.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    with _peer_at_work():
        quantiser = quantization.QDQQuantizer(
            copy,
            per_channel=True,
            reduce_range=False,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=quantization.TensorsData(quantization.CalibrationMethod.MinMax, limits),
            nodes_to_quantize=[*layers, *(pool.name for pool in pools)],
            nodes_to_exclude=[],
            op_types_to_quantize=[*PRODUCTS, "MaxPool"],
            extra_options={"OpTypesToExcludeOutputQuantization": list(PRODUCTS), "ForceQuantizeNoInputCheck": True},
        )
        quantiser.quantize_model()
        quantiser.model.topological_sort()
    return bytes(quantiser.model.model.SerializeToString())


def _pools_before(model: onnx.ModelProto, sites: Sequence[Site]) -> list[onnx.NodeProto]:
    """The max pools that alone read their input, and feed a site. Rounding before one gives the same, in less time."""
    uses = count_uses(model)
    tensors = {site.tensor for site in sites}
    pools = [node for node in model.graph.node if node.op_type == "MaxPool" and len(node.output) == 1]
    return [pool for pool in pools if pool.output[0] in tensors and uses[pool.input[0]] == 1]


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
