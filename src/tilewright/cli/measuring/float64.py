"""Runs a whole ONNX model in float64, which shows how much rounding has moved each engine's results."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.compiler.inference import shaping_tensors
from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Node, Program
from tilewright.compiler.runner import Runner
from tilewright.frontends.onnx.containers import from_output
from tilewright.frontends.onnx.files import parse_model, read_file
from tilewright.frontends.onnx.importer import import_model
from tilewright.frontends.onnx.storage import Storage
from tilewright.ops.casts import TypeCast
from tilewright.ops.movement.shapes import ShapeOf, SizeOf
from tilewright.runtime.planner import Settings
from tilewright.runtime.threads import resolve_threads


class Float64Model:
    """The model with every float widened before any pass rounds a weight, and with no Winograd or FFT.

    It runs on Tilewright's own ops. So it measures rounding, and cannot show that an op is misread.
    """

    def __init__(self, source: Path | bytes, outputs: Sequence[str] | None = None) -> None:
        data, storage = (source, Storage()) if isinstance(source, bytes) else (read_file(source), Storage(source))
        imported = import_model(parse_model(data), storage, outputs)
        self._inputs = imported.inputs
        self._outputs = imported.outputs
        program = optimise(_widened(imported.program), exact=True)
        self._runner = Runner.of(program, Settings(resolve_threads(None), exact=True))

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self._runner.run([_widened(inputs[info.name]) for info in self._inputs])
        return {info.name: from_output(info, result) for info, result in zip(self._outputs, results)}


def _widened(value: Any) -> Any:
    """An array, an element type or a program, with float64 for every float in it. Anything else stays as it is."""
    if isinstance(value, np.dtype):
        return np.dtype(np.float64) if value.kind == "f" or value.name == "bfloat16" else value
    if isinstance(value, np.ndarray):
        return value.astype(_widened(value.dtype), copy=False)
    if isinstance(value, Program):
        return _widened_program(value)
    return value


def _widened_program(program: Program) -> Program:
    """The program in float64, except for its arithmetic on shapes.

    Sizes must be worked out in the model's own types: 0.7 of 10 is 7 in float32, but 6.99... once it is widened.
    So the arithmetic on shapes gets a copy that is not widened, and the casts to integers read that copy.
    """
    shaping = shaping_tensors(program)
    new_ids = itertools.count(program.unused_id())
    copies = {tensor: next(new_ids) for tensor in program.constants if tensor in shaping}
    constants = {tensor: _widened(array) for tensor, array in program.constants.items()}
    constants |= {copy: program.constants[tensor] for tensor, copy in copies.items()}
    nodes = []
    for node in program.nodes:
        operator = node.operator
        if isinstance(operator, ShapeOf | SizeOf):
            copies[node.outputs[0]] = node.outputs[0]
        elif not shaping.isdisjoint(node.outputs) and all(tensor in copies for tensor in node.reads):
            inputs = tuple(None if tensor is None else copies[tensor] for tensor in node.inputs)
            copies |= {tensor: next(new_ids) for tensor in node.outputs}
            nodes.append(node._replace(inputs=inputs, outputs=tuple(copies[tensor] for tensor in node.outputs)))
            if isinstance(operator, TypeCast) and operator.output_type.kind in "iu":
                node = node._replace(inputs=inputs)
        nodes.append(_widened_node(node))
    return dataclasses.replace(program, nodes=tuple(nodes), constants=constants)


def _widened_node(node: Node) -> Node:
    """The node with its attributes widened: the types of casts, and the bodies of branches and loops."""
    operator: Any = node.operator
    attributes = {field.name: _widened(getattr(operator, field.name)) for field in dataclasses.fields(operator)}
    return node._replace(operator=dataclasses.replace(operator, **attributes))
