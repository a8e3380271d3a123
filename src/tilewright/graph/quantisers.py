"""oneDNN's four quantisers. They only describe an op: each is restated as one of `ops.quantisation` before it runs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.jit import FLOAT32
from tilewright.ops.attributes import Floats, Ints
from tilewright.ops.operator import Operator, Spec, internal
from tilewright.ops.quantisation import DequantizeLinear, Quantiser, QuantizeLinear, RepeatBlocks


class OneDnnQuantiser(Operator):
    qtype: Literal["per_tensor", "per_channel"] = "per_tensor"
    axis: int = 1
    output_type: np.dtype = internal(FLOAT32)

    quantises: ClassVar[bool]

    def restated(self, input_type: np.dtype) -> Quantiser:
        qtype = "by_shape" if self.blocks() else self.qtype
        if self.quantises:
            return QuantizeLinear(qtype=qtype, axis=self.axis, output_type=self.output_type, rounds_last=True)
        return DequantizeLinear(qtype=qtype, axis=self.axis, output_type=self.output_type, input_type=input_type)

    def constants(self) -> list[np.ndarray]:
        """The scales and zero points that are attributes. As inputs, they let layers share their kernels."""
        return []

    def blocks(self) -> RepeatBlocks | None:
        """The operator that spreads a parameter over its group, if there are groups."""
        return None

    def result(self, x: Spec, *parameters: Spec) -> Spec:
        if blocks := self.blocks():
            parameters = tuple(blocks.infer(parameter, x) for parameter in parameters)
        return self.restated(x.dtype).infer(x, *parameters)


class Static(OneDnnQuantiser):
    scales: Floats
    zps: Ints = ()

    def constants(self) -> list[np.ndarray]:
        scales = np.array(self.scales, np.float32)
        return [scales, np.array(self.zps, np.int32)] if self.zps else [scales]

    def infer(self, x: Spec) -> Spec:
        return self.result(x, *map(Spec.of, self.constants()))


class Dynamic(OneDnnQuantiser):
    def infer(self, x: Spec, scales: Spec, zeros: Spec | None = None) -> Spec:
        return self.result(x, scales) if zeros is None else self.result(x, scales, zeros)


class Quantize(Static, kind="Quantize", public=True):
    quantises = True


class Dequantize(Static, kind="Dequantize", public=True):
    quantises = False


class DynamicQuantize(Dynamic, kind="DynamicQuantize", public=True):
    quantises = True


class DynamicDequantize(Dynamic, kind="DynamicDequantize", public=True):
    qtype: Literal["per_tensor", "per_channel", "per_group"] = "per_tensor"  # type: ignore[assignment]
    group_shape: Ints = ()

    quantises = False

    def blocks(self) -> RepeatBlocks | None:
        return RepeatBlocks(block_shape=self.group_shape) if self.qtype == "per_group" else None


def restate_quantisers(program: Program, types: Mapping[int, np.dtype], unused_ids: Iterator[int]) -> Program:
    """The program with oneDNN's quantisers replaced. `types` holds the element type of each one's first input."""
    nodes = []
    constants = dict(program.constants)
    for node in program.nodes:
        quantiser = node.operator
        if not isinstance(quantiser, OneDnnQuantiser):
            nodes.append(node)
            continue
        x, *parameters = node.reads
        for value in quantiser.constants():
            parameters.append(next(unused_ids))
            constants[parameters[-1]] = value
        if blocks := quantiser.blocks():
            repeats = [Node(blocks, (parameter, x), (next(unused_ids),), node.ops) for parameter in parameters]
            nodes += repeats
            parameters = [repeat.outputs[0] for repeat in repeats]
        nodes.append(node._replace(operator=quantiser.restated(types[x]), inputs=(x, *parameters)))
    return replace(program, nodes=tuple(nodes), constants=constants)
