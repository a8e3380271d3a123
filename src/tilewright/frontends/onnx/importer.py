"""Walks an ONNX model, with its subgraphs and functions, and gives each node to its rule."""

from collections import ChainMap, Counter
from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.frontends.onnx.attributes import attributes_of, refuse_unknown_attributes
from tilewright.frontends.onnx.expansion import MAX_DEPTH, MAX_NODES
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.functions import (
    DEFINED_ON_LAST_AXIS,
    STANDARD_DOMAINS,
    Functions,
    called,
    schema_of,
    without_attribute,
)
from tilewright.frontends.onnx.missing_ops import missing_ops_error
from tilewright.frontends.onnx.node import Draft, OnnxNode
from tilewright.frontends.onnx.opsets import NEWEST_OPSETS, Opsets, check_opset, with_imports
from tilewright.frontends.onnx.ordering import names_captured, names_read, needed_nodes, subgraphs
from tilewright.frontends.onnx.rules import control_flow, rule_for, sequences
from tilewright.frontends.onnx.sparse_tensors import decode_sparse
from tilewright.frontends.onnx.storage import Storage
from tilewright.frontends.onnx.tensors import (
    PACKED_TYPES,
    Container,
    TensorInfo,
    decode,
    describe,
    raw_bytes,
    unwrapped,
)
from tilewright.logical_tensor import LogicalTensor
from tilewright.sizes.classes import StatedShape


@dataclass(frozen=True)
class Imported:
    program: Program
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    defaults: dict[int, TensorInfo]
    """The constants that the file also lists as inputs, by tensor id. A caller may feed them."""


def import_model(model: Message, storage: Storage, outputs: Sequence[str] | None = None) -> Imported:
    graph = model.graph
    wanted = [value.name for value in graph.output] if outputs is None else list(outputs)
    _check_outputs(graph, wanted)
    nodes = needed_nodes(graph.node, wanted)
    listed = [describe(value) for value in graph.input]
    for name, times in Counter(info.name for info in listed).items():
        if times > 1:
            raise InvalidArgumentError(f"two inputs are named {name!r}.")
    walker = _Walker(model)
    scope = _Scope(Draft(storage), {}, with_imports(NEWEST_OPSETS, model.opset_import), 0)
    walker.refuse_unknown_ops(nodes, scope.opset)

    tensors = scope.tensors
    _add_initializers(scope, graph, nodes, [*wanted, *(info.name for info in listed)])
    defaults = {tensors[info.name].id: info for info in listed if info.name in tensors}
    scope.draft.overridable.update(defaults)
    inputs = tuple(info for info in listed if info.name not in tensors)
    tensors.update({info.name: scope.draft.tensor() for info in inputs})
    for value in graph.input:
        container, tensor_type = unwrapped(value.type)
        scope.draft.types.state(tensors[value.name], tensor_type.elem_type)
        if tensors[value.name].id not in defaults:
            scope.draft.containers[tensors[value.name].id] = container
    results = walker.translate(nodes, scope, wanted)

    input_ids = [tensors[info.name].id for info in inputs]
    output_ids = [tensor.id for tensor in results]
    program = Program.of(scope.draft.ops, input_ids, output_ids, scope.draft.own_constants)
    stated: dict[int, StatedShape] = dict.fromkeys(defaults, "fixed")
    for number, info in zip(input_ids, inputs):
        if info.shape is not None:
            stated[number] = tuple(size if isinstance(size, int) else None for size in info.shape)
    program = replace(program, stated_shapes=stated)
    declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    described = []
    for name, tensor in zip(wanted, results):
        info = describe(declared[name]) if name in declared else TensorInfo(name, None, None)
        container = scope.draft.containers.get(tensor.id, Container.NONE)
        info = replace(info, is_sequence=Container.SEQUENCE in container, is_optional=Container.OPTIONAL in container)
        described.append(info if info.dtype is not None else replace(info, dtype=scope.draft.types.half(tensor)))
    return Imported(program, inputs, tuple(described), defaults)


class _Scope(NamedTuple):
    """The graph or function body whose nodes are being translated, with the tensors that it can name."""

    draft: Draft
    tensors: MutableMapping[str, LogicalTensor]
    opsets: Opsets
    depth: int

    @property
    def opset(self) -> int:
        """The version of ONNX's own domain."""
        return self.opsets[""]

    def find(self, name: str) -> LogicalTensor:
        if name not in self.tensors:
            raise InvalidArgumentError(f"it reads {name!r}, which no node, input or initializer gives.")
        return self.tensors[name]


class _Walker:
    def __init__(self, model: Message) -> None:
        self._functions = Functions(model)
        self._nodes = 0
        self._entered: set[tuple[str, str, str]] = set()

    def refuse_unknown_ops(self, nodes: Sequence[Message], opset: int) -> None:
        unknown = Counter[str]()
        pending = list(reversed(nodes))
        visited = set()
        while pending:
            node = pending.pop()
            if (body := self._functions.local(node)) is not None:
                if (key := (body.domain, body.name, body.overload)) not in visited:
                    visited.add(key)
                    pending += body.node
            elif _holds_graphs(node):
                pending += (inner for graph in subgraphs(node) for inner in graph.node)
            elif rule_for(node) is None and not self._functions.is_standard(node, opset):
                unknown[_kind(node)] += 1
        if unknown:
            raise missing_ops_error(unknown)

    def translate(self, nodes: Sequence[Message], scope: _Scope, wanted: Sequence[str]) -> list[LogicalTensor]:
        self._nodes += len(nodes)
        if scope.depth > MAX_DEPTH or self._nodes > MAX_NODES:
            raise UnsupportedError(
                f"the model nests over {MAX_DEPTH} deep, or expands to over {MAX_NODES:,} nodes."
                " Split it into smaller models."
            )
        used = set(wanted).union(*map(names_read, nodes)) - {""}
        written = _own(scope.tensors)
        for message in nodes:
            with blame(f"{_kind(message)} {message.name or message.output[0]!r}"):
                results = self._node(message, scope, used)
                if lacking := [name for name in message.output[len(results) :] if name in used]:
                    raise UnsupportedError(
                        f"its output {lacking[0]!r} is not supported. Export the model without using it."
                    )
                for name, tensor in zip(message.output, results):
                    if name and written.setdefault(name, tensor) is not tensor:
                        raise InvalidArgumentError(f"it writes {name!r}, which already has a value.")
        return [scope.find(name) for name in wanted]

    def _node(self, message: Message, scope: _Scope, used: Collection[str]) -> list[LogicalTensor]:
        inputs = [scope.find(name) if name else None for name in message.input]
        if (body := self._functions.local(message)) is not None:
            if (key := (body.domain, body.name, body.overload)) in self._entered:
                raise InvalidArgumentError(f"the function {body.name!r} calls itself, which ONNX does not allow.")
            self._entered.add(key)
            outputs = self._call(body, message, inputs, scope, used)
            self._entered.remove(key)
            return outputs
        self._check_definition(message, scope)
        node = OnnxNode(scope.draft, message, inputs, scope.opset)
        if _holds_graphs(message):
            return control_flow.RULES[message.op_type](node, _Subgraphs(self, message, scope))
        if message.op_type not in sequences.RULES:
            node.require_tensors(inputs)
        if (rule := rule_for(message)) is None:
            return self._call_standard(message, node, scope, used)
        result = rule(node)
        results = result if isinstance(result, list) else [result]
        scope.draft.types.record(message, inputs, scope.opset, results)
        return results

    def _call_standard(
        self, message: Message, node: OnnxNode, scope: _Scope, used: Collection[str]
    ) -> list[LogicalTensor]:
        """Inline the standard's function for an op."""
        types = scope.draft.types
        inputs = list(node.inputs)
        axis = node.get("axis", int, -1) if message.op_type in DEFINED_ON_LAST_AXIS else -1
        if axis != -1:
            message = without_attribute(message, "axis")
            inputs[0] = node.op("SwapWithLast", node.input(0), axis=axis)
        body = self._functions.standard(message, scope.opset, lambda number: types.of(node.inputs[number]))
        results = self._call(body, message, inputs, scope, used)
        if axis == -1:
            return results
        swapped = node.op("SwapWithLast", results[0], axis=axis)
        types.state(swapped, results[0])
        return [swapped]

    def _check_definition(self, message: Message, scope: _Scope) -> None:
        """Refuse a node whose opset or attributes its rule, or the standard's function for it, does not know."""
        if rule_for(message) is not None or _holds_graphs(message):
            known = attributes_of(message, scope.opset)
        else:
            self.refuse_unknown_ops([message], scope.opset)
            known = list(schema_of(message, scope.opset).attributes)
        check_opset(message, scope.opsets)
        refuse_unknown_attributes(message, known, scope.opset)

    def _call(
        self, body: Message, call: Message, inputs: Sequence[LogicalTensor | None], scope: _Scope, used: Collection[str]
    ) -> list[LogicalTensor]:
        if len(inputs) > len(body.input):
            raise InvalidArgumentError(f"it has {len(inputs)} inputs, but its function takes {len(body.input)}.")
        given = {name: tensor for name, tensor in zip(body.input, inputs) if tensor is not None}
        wanted = [inner for inner, outer in zip(body.output, call.output) if outer in used]
        nodes = needed_nodes(called(body, call), wanted)
        for node in nodes:
            node.name = f"{call.name or call.output[0]}/{node.name or node.output[0]}"
        inner = _Scope(scope.draft, given, with_imports(scope.opsets, body.opset_import), scope.depth + 1)
        self.refuse_unknown_ops(nodes, inner.opset)
        results = dict(zip(wanted, self.translate(nodes, inner, wanted)))
        return [results.get(name) or scope.draft.tensor() for name in body.output]


class _Subgraphs:
    """Translates the graphs of one node. Their programs take the graph's own inputs, and then the captured tensors."""

    def __init__(self, walker: _Walker, message: Message, scope: _Scope) -> None:
        self._walker = walker
        self._scope = scope
        outer = [scope.tensors[name] for name in sorted(names_captured(message), key=str) if name in scope.tensors]
        self.captured = list({tensor.id: tensor for tensor in outer}.values())

    def translate(self, graph: Message, inputs: Sequence[LogicalTensor] = ()) -> control_flow.Subgraph:
        outer = self._scope
        wanted = [value.name for value in graph.output]
        inner = _Scope(outer.draft.branch(), ChainMap({}, outer.tensors), outer.opsets, outer.depth + 1)
        nodes = needed_nodes(graph.node, wanted)
        _add_initializers(inner, graph, nodes, wanted)
        inner.tensors.update(zip((value.name for value in graph.input), inputs))
        outputs = self._walker.translate(nodes, inner, wanted)
        input_ids, output_ids = ([tensor.id for tensor in side] for side in ([*inputs, *self.captured], outputs))
        return control_flow.Subgraph(
            Program.of(inner.draft.ops, input_ids, output_ids, inner.draft.own_constants), outputs
        )


def _kind(node: Message) -> str:
    """The node's op type, for an error message. It is quoted if it holds control characters."""
    kind = str(node.op_type) if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    return kind if kind.isprintable() else repr(kind)


def _holds_graphs(node: Message) -> bool:
    return node.domain in STANDARD_DOMAINS and node.op_type in control_flow.RULES


def _own(tensors: MutableMapping[str, LogicalTensor]) -> MutableMapping[str, LogicalTensor]:
    """The names that a scope defines itself. In a subgraph they may hide outer ones."""
    return tensors.maps[0] if isinstance(tensors, ChainMap) else tensors


def _add_initializers(scope: _Scope, graph: Message, nodes: Sequence[Message], names: Collection[str]) -> None:
    used = set(names).union(*map(names_read, nodes))
    for tensor in graph.sparse_initializer:
        if tensor.values.name in used:
            scope.tensors[tensor.values.name] = scope.draft.constant(decode_sparse(tensor, scope.draft.storage))
    for tensor in graph.initializer:
        if tensor.name in used:
            scope.tensors[tensor.name] = scope.draft.constant(decode(tensor, scope.draft.storage))
            scope.draft.types.state(scope.tensors[tensor.name], tensor.data_type)
            if tensor.data_type in PACKED_TYPES:
                stored = np.frombuffer(raw_bytes(tensor, scope.draft.storage), np.uint8)
                scope.draft.packed_bytes[scope.tensors[tensor.name].id] = stored


def _check_outputs(graph: Message, wanted: Sequence[str]) -> None:
    if not wanted:
        raise InvalidArgumentError("the model has no outputs.")
    given = (*graph.input, *graph.initializer, *(tensor.values for tensor in graph.sparse_initializer))
    known = [*(name for node in graph.node for name in node.output if name), *(value.name for value in given)]
    for name in set(wanted).difference(known):
        hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), map(str, known), 1))
        raise InvalidArgumentError(f"there is no tensor named {name!r} to output.{hint}")
