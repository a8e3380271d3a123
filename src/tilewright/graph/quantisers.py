"""Restates oneDNN's quantisers as elementwise ops, so that they fuse with their neighbours."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilewright.compiler.program import Program
from tilewright.kernels.formula import Formula
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Spec
from tilewright.ops.quantisation import Static, Typed
from tilewright.runtime.array import Shape

# An epilogue takes only operands of the type of its sums, and float32 holds every integer up to here.
_LARGEST_ZERO_POINT = 1 << 24


class Quantiser(Elementwise):
    """`typed`, with its scales and zero points as inputs. As attributes, each layer's would need its own kernel."""

    typed: Typed

    def infer(self, x: Spec, *parameters: Spec) -> Spec:
        return self.typed.result(x, *parameters)

    def aligned(self, *inputs: Spec) -> list[Shape]:
        x, *parameters = inputs
        return [x.shape, *(self.typed.aligned(parameter, x) for parameter in parameters)]

    def formula(self, *inputs: Spec) -> Formula:
        return self.typed.formula(*inputs)


def with_fusing_quantisers(program: Program, unused_ids: Iterator[int]) -> Program:
    nodes, constants = [], dict(program.constants)
    for node in program.nodes:
        typed = node.operator
        if isinstance(typed, Typed) and _gains_by_fusing(typed, node.outputs[0] in program.outputs):
            lists = (typed.scales, typed.zps or (0,) * len(typed.scales)) if isinstance(typed, Static) else ()
            parameters = {next(unused_ids): np.array(numbers, np.float32) for numbers in lists}
            constants |= parameters
            node = node._replace(operator=Quantiser(typed=typed), inputs=(*node.reads, *parameters))
        nodes.append(node)
    return replace(program, nodes=tuple(nodes), constants=constants)


def _gains_by_fusing(typed: Typed, is_output: bool) -> bool:
    # An epilogue cannot store integers, so a chain that ended in them would lose its place in one.
    if typed.quantises and is_output:
        return False
    if isinstance(typed, Static):
        return all(abs(zero) <= _LARGEST_ZERO_POINT for zero in typed.zps)
    return typed.qtype in ("per_tensor", "per_channel")
