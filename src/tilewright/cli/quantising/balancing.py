"""Evens out the sizes of a tensor's channels, which share one scale, at the cost of the next layers' weights.

Dividing a channel by a factor and multiplying its weights by it changes no result. But a small channel no longer
rounds to nothing beside a large one.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilewright.cli.quantising.calibration import Calibrated, Range
from tilewright.cli.quantising.sites import Layer, Site, count_uses

# A channel that was small on every sample may be large on another input, and would then be clipped.
_LEAST_SHARE = 1 / 32


def balanced(calibrated: Calibrated) -> Calibrated:
    """The same function, with a Mul before each site whose tensor only its layers read."""
    model = onnx.ModelProto()
    model.CopyFrom(calibrated.model)
    graph = model.graph
    uses = count_uses(model)
    nodes = {node.name: node for node in graph.node}
    multiplications = {}
    sites = []
    ranges = dict(calibrated.ranges)
    for site in calibrated.sites:
        limits = ranges[site.tensor]
        if uses[site.tensor] > len(site.layers) or limits.low == limits.high:
            sites.append(site)
            continue
        factors = _factors(site, limits)
        tensor = f"{site.tensor}/balanced"
        inverses = (1 / factors).reshape(-1, *[1] * (-1 - site.channel_axis))
        graph.initializer.append(numpy_helper.from_array(inverses, f"{tensor}/factors"))
        multiplications[site.layers[0].name] = helper.make_node(
            "Mul", [site.tensor, f"{tensor}/factors"], [tensor], tensor
        )
        layers = [_scaled(layer, factors) for layer in site.layers]
        for layer in layers:
            graph.initializer.append(layer.weights)
            nodes[layer.name].input[:2] = tensor, layer.weights.name
        sites.append(site._replace(tensor=tensor, layers=layers))
        ranges[tensor] = Range(limits.lows / factors, limits.highs / factors)
    ordered = [each for node in graph.node for each in (multiplications.get(node.name), node) if each is not None]
    del graph.node[:]
    graph.node.extend(ordered)
    return Calibrated(model, sites, ranges)


def _factors(site: Site, limits: Range) -> np.ndarray:
    peaks = _shares(np.maximum(-limits.lows, limits.highs))
    # A depthwise filter has a scale of its own for its one channel, so any factor costs it nothing.
    if all(layer.groups == len(peaks) for layer in site.layers):
        return peaks
    # Otherwise the tensor and the weights share the unevenness, as in SmoothQuant (Xiao and others, 2023).
    sizes = [np.abs(_by_channel(layer)).max(axis=(1, 3)).ravel() for layer in site.layers]
    return np.sqrt(peaks / _shares(np.max(sizes, axis=0)))


def _shares(sizes: np.ndarray) -> np.ndarray:
    return np.maximum(sizes / (sizes.max() or 1), _LEAST_SHARE).astype(np.float32)


def _by_channel(layer: Layer) -> np.ndarray:
    """The weights as [group, filter, channel, tap]."""
    weights = np.moveaxis(numpy_helper.to_array(layer.weights), layer.filter_axis, 0)
    return weights.reshape(layer.groups, len(weights) // layer.groups, weights.shape[1], -1)


def _scaled(layer: Layer, factors: np.ndarray) -> Layer:
    scaled = _by_channel(layer) * factors.reshape(layer.groups, 1, -1, 1)
    weights = scaled[0, :, :, 0].T if layer.filter_axis else scaled.reshape(tuple(layer.weights.dims))
    return layer._replace(weights=numpy_helper.from_array(weights, f"{layer.name}/balanced weights"))
