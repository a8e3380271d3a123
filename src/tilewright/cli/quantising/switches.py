"""A float model in which an input switches each site's rounding on, so that one compiled model tries any choice."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.files.outputs import tensors_of
from tilewright.cli.measuring.agreement import Outputs
from tilewright.cli.quantising.calibration import STEPS, Calibrated, Range
from tilewright.cli.quantising.sites import Layer

_LARGEST_WEIGHT = 127
_PREFIX = "tilewright quantize "


class SwitchedModel:
    def __init__(self, calibrated: Calibrated, threads: int) -> None:
        self._tensors = [site.tensor for site in calibrated.sites]
        self._model = tw.load(_with_switches(calibrated).SerializeToString(), threads=threads)

    def run(self, feeds: Feeds, rounded: Collection[str]) -> Outputs:
        """The outputs when only the sites of the tensors named in `rounded` are quantised."""
        switches = {_switch(tensor): np.array(tensor in rounded) for tensor in self._tensors}
        return tensors_of(self._model.run(feeds | switches))


def _switch(tensor: str) -> str:
    return f"{_PREFIX}switch {tensor}"


def _with_switches(calibrated: Calibrated) -> onnx.ModelProto:
    model, sites, ranges = calibrated
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    switched = {site.tensor: f"{_PREFIX}input {site.tensor}" for site in sites}
    layers = {layer.name: (site, layer) for site in sites for layer in site.layers}
    added = []
    for site in sites:
        graph.input.append(helper.make_tensor_value_info(_switch(site.tensor), onnx.TensorProto.BOOL, []))
        added += _switched_tensor(graph, site.tensor, ranges[site.tensor], switched[site.tensor])
    for node in graph.node:
        node.input[:] = [switched.get(name, name) for name in node.input]
        if node.name in layers:
            site, layer = layers[node.name]
            rounded = _constant(graph, f"rounded {layer.name}", _rounded_weights(layer))
            node.input[1] = f"{_PREFIX}weights {layer.name}"
            added.append(
                helper.make_node("Where", [_switch(site.tensor), rounded, layer.weights.name], [node.input[1]])
            )
    # Tilewright takes nodes in any order.
    graph.node.extend(added)
    return result


def _switched_tensor(graph: onnx.GraphProto, tensor: str, limits: Range, result: str) -> list[onnx.NodeProto]:
    step = (limits.high - limits.low) / STEPS or 1
    scale = _constant(graph, f"scale {tensor}", np.array(step, np.float32))
    zero_point = _constant(graph, f"zero point {tensor}", np.array(round(-limits.low / step), np.uint8))
    levels = f"{_PREFIX}levels {tensor}"
    rounded = f"{_PREFIX}values {tensor}"
    return [
        helper.make_node("QuantizeLinear", [tensor, scale, zero_point], [levels]),
        helper.make_node("DequantizeLinear", [levels, scale, zero_point], [rounded]),
        helper.make_node("Where", [_switch(tensor), rounded, tensor], [result]),
    ]


def _rounded_weights(layer: Layer) -> np.ndarray:
    weights = numpy_helper.to_array(layer.weights)
    other_axes = tuple(axis for axis in range(weights.ndim) if axis != layer.filter_axis)
    steps = np.abs(weights).max(other_axes, keepdims=True) / _LARGEST_WEIGHT
    steps[steps == 0] = 1
    return np.rint(weights / steps) * steps


def _constant(graph: onnx.GraphProto, name: str, value: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(value, _PREFIX + name))
    return _PREFIX + name
