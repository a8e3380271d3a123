"""A part of a graph that is compiled and run as one."""

from collections.abc import Sequence

from tilewright.dtypes import DESCRIBED_ONLY, DataType
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.graph.compiled import CompiledPartition
from tilewright.graph.encodings import check_port, transposes_sparse
from tilewright.graph.layouts import opaque_order
from tilewright.graph.ports import by_id
from tilewright.graph.sparse_transpose import CompiledSparseTranspose
from tilewright.graph.support import Entry
from tilewright.logical_tensor import Encoding, LayoutType, LogicalTensor, Property
from tilewright.runtime.planner import Settings
from tilewright.runtime.precision import checked_precision
from tilewright.runtime.threads import resolve_threads


class Partition:
    """Ops that are compiled together. A partition that is not supported holds one op, and `reason` says why."""

    def __init__(self, entries: Sequence[Entry], inputs: list[LogicalTensor], outputs: list[LogicalTensor]) -> None:
        self.ops = [entry.op for entry in entries]
        self.input_ports = inputs
        self.output_ports = outputs
        self.is_supported = entries[0].node is not None
        self.reason = entries[0].reason
        self._nodes = [entry.node for entry in entries if entry.node]
        self._inputs, self._outputs = ({x.id: x for x in ports} for ports in (inputs, outputs))

    def compile(
        self,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        *,
        threads: int | None = None,
        exact: bool = False,
        tune: bool = False,
        precision: str = "float32",
    ) -> CompiledPartition:
        """Compile for one description of each port, in any order. The keywords are those of `tilewright.load`."""
        if not self.is_supported:
            raise UnsupportedError(f"This partition cannot be compiled. {self.reason}")
        given = by_id(inputs, LogicalTensor, self._inputs, "input")
        wanted = by_id(outputs, LogicalTensor, self._outputs, "output")
        is_transpose = transposes_sparse(self.ops[0])
        for id, port in (self._inputs | self._outputs).items():
            check_port((given | wanted)[id], port, as_weights=not is_transpose)
        inputs = [_checked_input(_checked(given[id], port)) for id, port in self._inputs.items()]
        outputs = [_checked(x, self._outputs[id]) for id, x in wanted.items()]
        settings = Settings(
            resolve_threads(threads), bool(exact), bool(tune), precision=checked_precision(precision, exact)
        )
        kind = CompiledSparseTranspose if is_transpose else CompiledPartition
        return kind(self._nodes, inputs, outputs, settings)

    def __repr__(self) -> str:
        inputs = list(self._inputs)
        outputs = list(self._outputs)
        kinds = ", ".join(op.kind if op.kind.isidentifier() else repr(op.kind) for op in self.ops)
        return f"<Partition of {kinds}: {inputs} -> {outputs}{'' if self.is_supported else ', not supported'}>"


def _checked(x: LogicalTensor, port: LogicalTensor) -> LogicalTensor:
    """`x`, with the graph's type if it has none."""
    if x.data_type in DESCRIBED_ONLY or x.property == Property.HOST_SCALAR:
        raise UnsupportedError(f"{x!r} can be described, but Tilewright cannot compute with it.")
    if x.data_type != port.data_type and DataType.UNDEF not in (x.data_type, port.data_type):
        raise InvalidArgumentError(f"Tensor {x.id} is given as {x.data_type}, but the graph says {port.data_type}.")
    if x.layout_type == LayoutType.OPAQUE:
        opaque_order(x)
    if x.data_type != DataType.UNDEF:
        return x
    return LogicalTensor(
        x.id,
        port.data_type,
        x.dims,
        layout_type=x.layout_type,
        strides=x.strides if x.layout_type == LayoutType.STRIDED and x.encoding == Encoding.DENSE else None,
        layout_id=x.layout_id if x.layout_type == LayoutType.OPAQUE else None,
        property=x.property,
        encoding=x.encoding,
    )


def _checked_input(x: LogicalTensor) -> LogicalTensor:
    if x.data_type == DataType.UNDEF or x.layout_type == LayoutType.ANY:
        raise InvalidArgumentError(
            f"The input {x!r} needs a data_type, and a layout other than 'any'. "
            "If another partition produces it, take its description from that one's query_logical_tensor."
        )
    return x
