"""Runs a few ops, public or not, on arrays of any layout."""

import numpy as np

from tilewright.compiler.executable import Executable
from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Program
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op
from tilewright.runtime.planner import Settings


def op(kind, inputs, outputs, **attributes):
    return Op(outputs[0], kind, [*map(LogicalTensor, inputs)], [*map(LogicalTensor, outputs)], **attributes)


def executable(ops, inputs, outputs, threads=1):
    program = optimise(Program.of(ops, range(inputs), outputs, {}))
    return Executable(program, Settings(threads=threads), laid_out=range(inputs))


def run(kind, arrays, outputs=1, threads=1, **attributes):
    """The outputs of one op."""
    results = range(10, 10 + outputs)
    ops = [op(kind, range(len(arrays)), results, **attributes)]
    return executable(ops, len(arrays), results, threads).run(list(arrays))


def channels_last(x):
    """The same NCX tensor, with its channels innermost."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
