"""`tilewright bench --sparsity`: what pruning would buy, measured on copies with the smallest weights zeroed."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.measuring.comparison import Comparison, compare
from tilewright.cli.terminal import show, show_table
from tilewright.errors import InvalidArgumentError

CAVEAT = (
    "These copies were not retrained, so their outputs are not the model's. "
    "A pruned model needs retraining to regain its accuracy."
)
# Pruned networks keep their stem and their depthwise layers, whose filters see no more channels than this.
_FEW_CHANNELS = 3


def parse_shares(text: str) -> list[float]:
    try:
        shares = [float(word) for word in text.split(",")]
    except ValueError:
        shares = [math.nan]
    if not all(0 <= share <= 1 for share in shares):
        raise InvalidArgumentError(f"--sparsity is {text!r}, but must be shares from 0 to 1, such as 0.5,0.8,0.9.")
    return shares


def pruned_copy(source: Path | bytes, share: float) -> bytes:
    """The model with `share` of each layer's weights zeroed, from the least magnitude up."""
    import onnx

    model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, format="protobuf")
    tensors = list(_prunable(model.graph))
    if not tensors:
        name = "The model" if isinstance(source, bytes) else source
        raise InvalidArgumentError(
            f"{name}: --sparsity found nothing to prune. It needs a Gemm, a MatMul, or a Conv over more than "
            f"{_FEW_CHANNELS} channels, with dense floating-point weights in the file."
        )
    for tensor in tensors:
        weights = onnx.numpy_helper.to_array(tensor).copy()
        if zeros := round(share * weights.size):
            weights.put(np.argpartition(np.abs(weights), zeros - 1, axis=None)[:zeros], 0)
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights, tensor.name))
    return bytes(model.SerializeToString())


def _prunable(graph: Any) -> Iterator[Any]:
    """The weights that pruning would thin, each once."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            values = [attribute.t for attribute in node.attribute if attribute.name == "value"]
            tensors.update(zip(node.output, values))
    for node in graph.node:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or len(node.input) < 2:
            continue
        tensor = tensors.get(node.input[1])
        if tensor is None or tensor.data_type not in (tensor.FLOAT, tensor.DOUBLE, tensor.FLOAT16, tensor.BFLOAT16):
            continue
        if len(tensor.dims) > 1 and (node.op_type != "Conv" or tensor.dims[1] > _FEW_CHANNELS):
            yield tensors.pop(node.input[1])


def compare_pruned(
    given: Path | bytes, shares: Sequence[float], feeds: Feeds, threads: int, seconds: float
) -> dict[float, Comparison]:
    """For each share, time a pruned copy of the model on Tilewright and on the peers."""
    comparisons = {}
    for share in shares:
        source = pruned_copy(given, share)
        comparisons[share] = compare(tw.load(source, threads=threads), source, feeds, seconds)
    return comparisons


def show_pruned(given: Comparison, comparisons: dict[float, Comparison]) -> None:
    rows = []
    for share, comparison in comparisons.items():
        seconds = comparison.ours.seconds
        rival = comparison.fastest_rival
        against = [f"{rival.seconds * 1e3:.3f}", f"{comparison.ratio(rival):.2f}"] if rival else ["", ""]
        rows.append([f"{100 * share:g}%", f"{seconds * 1e3:.3f}", f"{given.ours.seconds / seconds:.2f}", *against])
    show()
    show_table(["Zeros", "Time (ms)", "Gain", "Fastest peer (ms)", "Ratio"], rows)
    show(f"\n{CAVEAT}")
