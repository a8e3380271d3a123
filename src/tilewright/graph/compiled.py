"""A partition, compiled for one description of its ports: it checks the caller's tensors, and runs."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.compiler.executable import Executable, Into
from tilewright.compiler.inference import shaping_tensors
from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Node
from tilewright.compiler.shape_cache import ShapeCache
from tilewright.dtypes import computed_type, numpy_type, widened
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.graph.constant_cache import PackedConstants, constant_store
from tilewright.graph.layouts import check_writable_strides, opaque_id, opaque_order
from tilewright.graph.outputs import bound_output, described_outputs, laid_out
from tilewright.graph.ports import by_id, inplace_pairs, is_one_formula, outputs_in_place
from tilewright.graph.tensor import Allocator, Tensor, check_array, elements, wrap
from tilewright.graph.translation import translate
from tilewright.logical_tensor import LayoutType, LogicalTensor, Property, agree, known
from tilewright.profiling import Explanation, explain
from tilewright.runtime.array import addressable
from tilewright.runtime.planner import Settings
from tilewright.runtime.requests import RunLog
from tilewright.runtime.step import Step
from tilewright.runtime.workspace import Workspaces
from tilewright.support.pickling import check_version, versioned

_MOST_SHAPES = 64


class CompiledPartition:
    """What `Partition.compile` returns. It may be executed from many threads at once.

    `inplace_ports` lists the pairs (input id, output id) that may share a buffer.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        settings: Settings,
    ) -> None:
        self._nodes = nodes
        self._settings = settings
        self._asked_ports = (inputs, outputs)
        self._prepare(inputs, outputs)

    def _prepare(self, inputs: Sequence[LogicalTensor], outputs: Sequence[LogicalTensor]) -> None:
        program, self._deduced = translate(self._nodes, inputs, outputs)
        self._program = program
        # Partitions are cut so that only their inputs can set a shape.
        self._pinned = shaping_tensors(program)
        self._described = list(dict.fromkeys([*self._deduced, *program.outputs]))
        self._shapes = ShapeCache(program, self._described, self._pinned)
        self._inputs = {x.id: x for x in inputs}
        self._outputs = {x.id: x for x in described_outputs(program, inputs, outputs, self._deduced, self._settings)}
        self._pairs = inplace_pairs(program, self._inputs | self._outputs)
        self._is_one_formula = is_one_formula(program)
        self._constants = [x.id for x in inputs if x.property == Property.CONSTANT]
        self._variables = tuple(x.id for x in inputs if x.property != Property.CONSTANT)
        self._cache = constant_store()
        self._workspaces = Workspaces()
        self._executable = None if self._constants else self._with_constants([])
        self._bindings: dict[Hashable, list[Allocator]] = {}
        if not self._pinned and all(known(x.dims) is not None for x in inputs):
            self._bindings[None] = [Allocator(x) for x in self._outputs.values()]

    @property
    def inplace_ports(self) -> list[tuple[int, int]]:
        return list(self._pairs)

    def query_logical_tensor(self, id: int) -> LogicalTensor:
        """The description of a port, with all that compilation deduced and chose."""
        tensor = (self._inputs | self._outputs).get(id) if isinstance(id, Hashable) else None
        if tensor is None:
            raise InvalidArgumentError(
                f"{id!r} is not the id of a port. The inputs are {list(self._inputs)}, "
                f"and the outputs {list(self._outputs)}."
            )
        return tensor

    def execute(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Run on one tensor for each port, in any order. The result is `outputs`, or new tensors in compile's order."""
        return self._execute(inputs, outputs, None)[0]

    def explain(self, inputs: Sequence[Tensor]) -> Explanation:
        """Run several times, and report each step's ops, algorithm and time."""
        return explain(lambda seconds: self._execute(inputs, None, seconds)[1], self._settings)

    def __getstate__(self) -> dict[str, Any]:
        inputs, outputs = self._asked_ports
        # The copy keeps the layouts that were chosen here, which the caller may have given to other partitions.
        outputs = [self._outputs[x.id] if self._outputs[x.id].layout_type == LayoutType.OPAQUE else x for x in outputs]
        return versioned(
            ops=[node.ops[0] for node in self._nodes],
            inputs=inputs,
            outputs=outputs,
            opaque_orders=[opaque_order(x) for x in (*inputs, *outputs) if x.layout_type == LayoutType.OPAQUE],
            options={name: getattr(self._settings, name) for name in ("threads", "exact", "tune", "precision")},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("partition", state)
        for order in state["opaque_orders"]:
            opaque_id(order)  # This process may not know the layout yet.
        nodes = [Node.of(op) for op in state["ops"]]
        CompiledPartition.__init__(self, nodes, state["inputs"], state["outputs"], Settings(**state["options"]))

    def __repr__(self) -> str:
        return f"<CompiledPartition {list(self._inputs.values())} -> {list(self._outputs.values())}>"

    def _execute(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None, seconds: dict[int, float] | None
    ) -> tuple[list[Tensor], Sequence[Step]]:
        arrays = _arrays(inputs, self._inputs, "input")
        allocators = self._bindings.get(None) or self._bind(arrays)
        last = tuple[int, ...]()
        if outputs is None:
            targets = [each.new_array() for each in allocators]
            outputs = [wrap(each.tensor, out) for each, out in zip(allocators, targets)]
        else:
            given = _arrays(outputs, self._outputs, "output")
            for each in allocators:
                _check_output(each.tensor, given[each.tensor.id])
            last = outputs_in_place(arrays, given, self._pairs)
            targets = list(given.values())
        direct = [_written_directly(out) for out in targets]
        into = Into(direct, () if self._is_one_formula else last)
        variables = [widened(arrays[x]) for x in self._variables]
        log = None if seconds is None else RunLog(True, seconds)
        if self._executable is not None:
            self._executable.run(variables, into, log)
        else:
            buffers = [arrays[x] for x in self._constants]
            packed = self._cache.find(buffers, lambda *_: PackedConstants(self._with_constants(buffers), buffers))
            packed.executable.run(variables, into, log)
            packed.weigh()
        for out, result in zip(targets, direct):
            if out is not result:
                with np.errstate(over="ignore"):
                    out[...] = result
        return list(outputs), log.steps if log else ()

    def _with_constants(self, buffers: Sequence[np.ndarray]) -> Executable:
        constants = {**self._program.constants, **dict(zip(self._constants, map(widened, buffers)))}
        program = optimise(replace(self._program, inputs=self._variables, constants=constants), self._settings.exact)
        fixed = laid_out(list(self._inputs.values()))
        return Executable(program, self._settings, pinned=self._pinned, laid_out=fixed, workspaces=self._workspaces)

    def _bind(self, arrays: Mapping[int, np.ndarray]) -> list[Allocator]:
        """An allocator for each output, given inputs of these shapes."""
        key = (*[x.shape for x in arrays.values()], *[arrays[tensor].tobytes() for tensor in self._pinned])
        allocators = self._bindings.get(key)
        if allocators is None:
            given = [widened(x) if tensor in self._pinned else _like(x) for tensor, x in arrays.items()]
            specs = dict(zip(self._described, self._shapes.specs(given)))
            for tensor, (data_type, dims) in self._deduced.items():
                if not agree(dims, specs[tensor].shape):
                    raise InvalidArgumentError(
                        f"These inputs give tensor {tensor} the shape {specs[tensor].shape}, but {dims} is stated."
                    )
                if specs[tensor].dtype != computed_type(numpy_type(data_type)):
                    raise UnsupportedError(f"Tensor {tensor} comes out as {specs[tensor].dtype}, not as {data_type}.")
            allocators = [Allocator(bound_output(x, specs[x.id].shape)) for x in self._outputs.values()]
            if len(self._bindings) >= _MOST_SHAPES:
                self._bindings.clear()
            self._bindings[key] = allocators
        return allocators


def _arrays(tensors: Sequence[Tensor], ports: Mapping[int, LogicalTensor], side: str) -> dict[int, np.ndarray]:
    """The tensors' elements, checked, and in the order of `ports`."""
    found = by_id(tensors, Tensor, ports, side)
    arrays = {}
    for id, port in ports.items():
        tensor = found[id].logical_tensor
        if tensor is not port and _layout(tensor) != _layout(port):
            raise InvalidArgumentError(f"The {side} is {tensor!r}, but the partition was compiled for {port!r}.")
        # This is checked in every call, because the owner of an array can change its shape or type after wrapping it.
        arrays[id] = elements(found[id])
        check_array(port, arrays[id], "the compiled partition")
    return arrays


def _like(x: np.ndarray) -> np.ndarray:
    """An array with the shape that `x` has, and the type that it is computed in. Its elements mean nothing."""
    return np.ndarray(x.shape, computed_type(x.dtype), bytes(8), 0, (0,) * x.ndim)


def _layout(tensor: LogicalTensor) -> int | str:
    return tensor.layout_id if tensor.layout_type == LayoutType.OPAQUE else tensor.encoding


def _check_output(tensor: LogicalTensor, out: np.ndarray) -> None:
    if out.shape != tensor.dims:
        raise InvalidArgumentError(f"The output {tensor.id} has shape {out.shape}, but the result has {tensor.dims}.")
    if not out.flags.writeable:
        raise InvalidArgumentError(f"The output {tensor.id} is read-only.")
    if not out.flags.c_contiguous:
        check_writable_strides(tensor.id, out.shape, tuple(stride // out.itemsize for stride in out.strides))


def _written_directly(out: np.ndarray) -> np.ndarray:
    """`out` if the kernels can write it, and else a temporary array that they can."""
    dtype = computed_type(out.dtype)
    if out.dtype == dtype and (out.flags.c_contiguous or min(out.strides) >= 0) and addressable(out) is out:
        return out
    return np.empty_like(out, dtype)
