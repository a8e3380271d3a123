"""Runs a whole ONNX model in float64, which shows how much rounding has moved each engine's results."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Node, Program
from tilewright.compiler.stages import Runner
from tilewright.frontends.onnx.containers import from_output
from tilewright.frontends.onnx.files import parse_model, read_file
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.runtime.planner import Settings
from tilewright.runtime.threads import resolve_threads


class Float64Model:
    """The model with every float widened before any pass rounds a weight, and with no Winograd or FFT.

    It runs on Tilewright's own ops. So it measures rounding, and cannot show that an op is misread.
    """

    def __init__(self, source: Path | bytes, outputs: Sequence[str] | None = None) -> None:
        data, storage = (source, Storage()) if isinstance(source, bytes) else (read_file(source), Storage(source))
        imported = import_model(parse_model(data), storage, outputs)
        self._inputs, self._outputs = imported.inputs, imported.outputs
        program = optimise(_widened(imported.program), exact=True)
        self._runner = Runner(program, Settings(resolve_threads(None), exact=True))

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        results, _ = self._runner.run([_widened(inputs[info.name]) for info in self._inputs])
        return {info.name: from_output(info, result) for info, result in zip(self._outputs, results)}


def _widened(value: Any) -> Any:
    """An array, an element type or a program, with float64 for every float in it. Anything else stays as it is."""
    if isinstance(value, np.dtype):
        return np.dtype(np.float64) if value.kind == "f" or value.name == "bfloat16" else value
    if isinstance(value, np.ndarray):
        return value.astype(_widened(value.dtype), copy=False)
    if isinstance(value, Program):
        constants = {tensor: _widened(array) for tensor, array in value.constants.items()}
        return dataclasses.replace(value, nodes=tuple(map(_widened_node, value.nodes)), constants=constants)
    return value


def _widened_node(node: Node) -> Node:
    """Attributes hold the types of casts, and the bodies of branches and loops."""
    operator: Any = node.operator
    attributes = {field.name: _widened(getattr(operator, field.name)) for field in dataclasses.fields(operator)}
    return node._replace(operator=dataclasses.replace(operator, **attributes))
