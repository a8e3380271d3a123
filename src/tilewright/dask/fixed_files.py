"""Frees the program of a file that fixes its input's size, so that it runs on tiles of any size."""

from dataclasses import replace

import numpy as np

from tilewright.compiler.control_flow import If
from tilewright.compiler.inference import Inference
from tilewright.compiler.program import Program
from tilewright.dtypes import widened
from tilewright.model import Model, program_of
from tilewright.ops.operator import Spec
from tilewright.ops.sampling.resize import Resize


def stated_input(model: Model) -> Spec | None:
    """The input as the program sees it, if the file fixes every size but the batch."""
    (info,) = model.inputs
    sizes = [size for size in (info.shape or ())[1:] if type(size) is int]
    if info.shape is None or info.dtype is None or len(sizes) != len(info.shape) - 1:
        return None
    return Spec(widened(np.empty(0, info.dtype)).dtype, (info.shape[0] if type(info.shape[0]) is int else 1, *sizes))


def open_program(model: Model) -> Program:
    """The model's program, in which each Resize to constant sizes has the scales that those sizes stand for."""
    program = program_of(model)[0]
    stated = stated_input(model)
    resizes = {
        position: node
        for position, node in enumerate(program.nodes)
        if isinstance(node.operator, Resize) and len(node.inputs) == 4 and node.inputs[3] in program.constants
    }
    can_infer = not any(isinstance(node.operator, If) or node.operator.is_dynamic for node in program.nodes)
    if stated is None or not resizes or not can_infer:
        return program
    specs = Inference(program).specs({program.inputs[0]: stated})
    nodes = list(program.nodes)
    constants = dict(program.constants)
    for tensor, (position, node) in enumerate(resizes.items(), program.unused_id()):
        resize = node.operator
        assert isinstance(resize, Resize)
        old, new = (np.array(specs[x].shape) for x in (node.reads[0], node.outputs[0]))
        scales = (new / old).astype(np.float32)
        # A map of one pixel is the result of a global pool, whatever the op that made it is called.
        is_global = ((old == 1) & (new > 1)).any()
        if not is_global and (scales * old == new).all() and resize.keep_aspect_ratio_policy == "stretch":
            constants[tensor] = scales
            nodes[position] = node._replace(operator=replace(resize, axes=None), inputs=(*node.inputs[:2], tensor))
    return replace(program, nodes=tuple(nodes), constants=constants)
