"""Finds the Fourier transforms whose phase is taken, so that an imaginary part of exactly 0 does no harm.

ONNX has no atan2. Exporters write atan(y / x), and add pi if y > 0 or else take it away. So the phase of 0 is NaN, and
that of a negative number is -pi, where PyTorch has 0 and pi. Vocoders such as Kokoro work on ONNX Runtime only because
its transforms leave rounding noise where ours give 0.
"""

from dataclasses import replace

from tilewright.compiler.program import Program
from tilewright.ops import KINDS
from tilewright.ops.fourier import Fourier

_MOVES_ELEMENTS = tuple(
    KINDS[kind] for kind in ("Gather", "Reshape", "Slice", "Split", "Squeeze", "StaticTranspose", "Unsqueeze")
)


def keep_phases_defined(program: Program) -> Program:
    nodes, writers = list(program.nodes), program.writers()

    def is_written_by(tensor: int, kinds: type | tuple[type, ...]) -> bool:
        return tensor in writers and isinstance(nodes[writers[tensor]].operator, kinds)

    for node in program.nodes:
        if isinstance(node.operator, KINDS["Atan"]) and is_written_by(node.reads[0], KINDS["Divide"]):
            tensor = nodes[writers[node.reads[0]]].reads[0]
            while is_written_by(tensor, _MOVES_ELEMENTS):
                tensor = nodes[writers[tensor]].reads[0]
            if is_written_by(tensor, Fourier):
                transform = nodes[writers[tensor]]
                assert isinstance(transform.operator, Fourier)
                nodes[writers[tensor]] = transform._replace(operator=replace(transform.operator, gives_phase=True))
    return replace(program, nodes=tuple(nodes))
