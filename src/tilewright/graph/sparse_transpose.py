"""A partition that transposes a sparse tensor, on the kernels that `tilewright.sparse` has for its encoding."""

import time
from collections.abc import Sequence

from tilewright import sparse
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.graph.compiled import CompiledPartition
from tilewright.graph.encodings import checked_sparse
from tilewright.graph.ports import by_id
from tilewright.graph.tensor import Tensor
from tilewright.graph.translation import translate
from tilewright.logical_tensor import Dims, LogicalTensor, agree
from tilewright.ops.movement.views import StaticTranspose
from tilewright.runtime.step import Step


class CompiledSparseTranspose(CompiledPartition):
    def _prepare(self, inputs: Sequence[LogicalTensor], outputs: Sequence[LogicalTensor]) -> None:
        (node,) = self._nodes
        (self._source,) = inputs
        (result,) = outputs
        # The dims are deduced by the very rule that serves dense tensors.
        data_type, dims = translate([node], inputs, outputs)[1][result.id]
        if data_type != self._source.data_type:
            raise UnsupportedError(f"{node}: a sparse tensor keeps its type {self._source.data_type}, not {data_type}.")
        self._node = node
        self._pairs = []
        self._result = _described(result, data_type, dims)
        self._inputs = {self._source.id: self._source}
        self._outputs = {result.id: self._result}
        op = node.ops[0]
        encoding = self._source.encoding
        self._step = Step((op.kind,), f"{encoding}_transpose", f"its input is {encoding}", op.name or "")

    def _execute(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None, seconds: dict[int, float] | None
    ) -> tuple[list[Tensor], Sequence[Step]]:
        source = self._source
        result = self._result
        operator = self._node.operator
        assert isinstance(operator, StaticTranspose)
        if outputs is not None:
            raise InvalidArgumentError(f"The output {result.id} is sparse, so execute makes it: give no outputs.")
        given = by_id(inputs, Tensor, self._inputs, "input")[source.id]
        x = checked_sparse(source, given.sparse(), "the compiled partition")
        started = time.perf_counter()
        with blame(self._node):
            y = sparse.transpose(x, operator.axes(x.ndim), threads=self._settings.threads)
        if not agree(result.dims, y.shape):
            raise InvalidArgumentError(
                f"This input gives the output {result.id} the shape {y.shape}, but {result.dims} is stated."
            )
        if seconds is not None:
            seconds[id(self._step)] = time.perf_counter() - started
            self._step.shape = y.shape
        return [Tensor(_described(result, result.data_type, y.shape), y)], [self._step]


def _described(x: LogicalTensor, data_type: str, dims: Dims | None) -> LogicalTensor:
    return LogicalTensor(x.id, data_type, dims, property=x.property, encoding=x.encoding)
