"""Turns a functional ATen graph into ops, with a Wildcard for each node that stays in PyTorch."""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from tilewright.compiler.inference import infer_node
from tilewright.compiler.program import Node
from tilewright.errors import Error
from tilewright.frontends.torch.call import Call, Operand, TorchSize, evaluated, require, size_of, symbols_in
from tilewright.frontends.torch.rules import RULES
from tilewright.frontends.torch.rules.attention import TAKE_A_MASK
from tilewright.graph.support import END, WILDCARD, Entry
from tilewright.logical_tensor import LogicalTensor
from tilewright.op import Op
from tilewright.ops.operator import Spec, as_list

_PRODUCTS = ("aten.addmm.default", "aten.mm.default")
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")


@dataclass
class Imported:
    entries: list[Entry] = field(default_factory=list)
    """The ops in running order, for the partitioner."""
    nodes: dict[int, fx.Node] = field(default_factory=dict)
    """The FX node of each tensor that has one, by id. A Wildcard's first output stands for all that its node gives."""
    constants: dict[int, np.ndarray] = field(default_factory=dict)
    size_lists: dict[int, tuple[TorchSize, ...]] = field(default_factory=dict)
    symbols: dict[sympy.Symbol, fx.Node] = field(default_factory=dict)
    """The graph's integer inputs."""
    ours: set[fx.Node] = field(default_factory=set)
    """The nodes that became ops."""


def import_graph(graph: fx.Graph, lasting: Collection[int]) -> Imported:
    """Translate the graph. `lasting` holds the numbers of the inputs that are a module's parameters and buffers."""
    return _Importer(graph, lasting).result


class _Importer:
    def __init__(self, graph: fx.Graph, lasting: Collection[int]) -> None:
        self.result = Imported()
        self._ids = count()
        inputs = graph.find_nodes(op="placeholder")
        constants = {node for number, node in enumerate(inputs) if number in lasting and _has_one_layout(node)}
        self._tensors = {
            node: LogicalTensor(next(self._ids), property="constant" if node in constants else "variable")
            for node in graph.nodes
        }
        self.result.nodes = {tensor.id: node for node, tensor in self._tensors.items()}
        self._examples: dict[sympy.Symbol, int] = {}
        for node in inputs:
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and isinstance(symbol := size_of(value), sympy.Symbol):
                if value.node.hint is not None:
                    self.result.symbols[symbol] = node
                    self._examples[symbol] = int(value.node.hint)
        self._calls: dict[fx.Node, Call] = {}
        self._reasons: dict[fx.Node, str] = {}
        self._ours = self.result.ours
        self._unused: set[fx.Node] = set()
        # From the end, because whether a view or a size is needed in PyTorch depends on its readers.
        for node in reversed(graph.nodes):
            if node.op == "call_function":
                self._decide(node)
        self.result.entries = list(self._entries(graph))

    def _decide(self, node: fx.Node) -> None:
        if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat) and self._has_only_our_readers(node):
            self._unused.add(node)
            return
        try:
            self._calls[node] = self._translate(node)
            self._ours.update([node, *_results(node)])
            if view := _unflattening(node):
                self._calls.pop(view, None)
        except Error as error:
            self._reasons[node] = str(error).rstrip(".")

    def _has_only_our_readers(self, node: fx.Node) -> bool:
        return all(user in self._ours or user in self._unused for user in node.users)

    def _translate(self, node: fx.Node) -> Call:
        target: Any = node.target
        require(str(target) in RULES, "Tilewright lacks this op")
        results = _results(node)
        # What a partition hands over is fresh memory, but PyTorch must see a view share that of its base.
        require(not target.is_view or all(map(self._has_only_our_readers, results)), "a view that PyTorch reads")
        mask = node.args[TAKE_A_MASK[str(target)]] if str(target) in TAKE_A_MASK else None
        operands: dict[fx.Node, Any] = {
            x: self._mask(x) if x is mask else self._argument(x) for x in node.all_input_nodes
        }
        given = dict(zip([parameter.name for parameter in target._schema.arguments], node.args)) | dict(node.kwargs)
        arguments = [given.get(parameter.name, parameter.default_value) for parameter in target._schema.arguments]
        value = (_unflattening(node) or node).meta["val"]
        first = value if isinstance(value, torch.Tensor) else next(each for each in value if each is not None)
        call = Call(node.name, self._shape(first), 1 + max(results.values(), default=0), self._ids)
        outputs = as_list(RULES[str(target)](call, *fx.node.map_arg(arguments, operands.__getitem__)))
        for result, number in results.items():
            require(number < len(outputs), f"its result {number} is used")
            call.ops.append(Op(next(self._ids), "Identity", [outputs[number]], [self._tensors[result]], name=node.name))
        self._check_shapes(call, [x for x in operands.values() if isinstance(x, Operand)], results)
        return call

    def _argument(self, node: fx.Node) -> Any:
        value: Any = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            return self._sizes([value])[0]
        require(isinstance(value, torch.Tensor), "a number in it changes from call to call")
        return Operand(self._tensors[node], self._shape(value), self._sizes(value.stride()))

    def _mask(self, node: fx.Node) -> Operand:
        value = node.meta["val"]
        return Operand(self._tensors[node], self._shape(value, torch.bool), self._sizes(value.stride()), np.dtype(bool))

    def _shape(self, value: Any, dtype: torch.dtype = torch.float32) -> tuple[TorchSize, ...]:
        """The shape of a tensor that the kernels can take."""
        require(value.dtype == dtype, f"it has a tensor of {value.dtype}")
        require(value.device.type == "cpu" and value.layout == torch.strided, "a tensor is not dense on the CPU")
        shape = self._sizes(value.shape)
        self._sizes(value.stride())
        require(0 not in shape, "a tensor is empty")
        return shape

    def _sizes(self, values: Any) -> tuple[TorchSize, ...]:
        sizes = tuple(map(size_of, values))
        require(symbols_in(sizes) <= self._examples.keys(), "a size depends on the data")
        return sizes

    def _check_shapes(self, call: Call, operands: list[Operand], results: Collection[fx.Node]) -> None:
        """Put the example's shapes through the ops, so that whatever they refuse stays in PyTorch."""
        examples = self._examples
        specs = {x.tensor.id: Spec(x.dtype, evaluated(x.shape, examples)) for x in operands}
        lists = {id: np.array(evaluated(sizes, examples), np.int64) for id, sizes in call.size_lists.items()}
        specs |= {id: Spec.of(value) for id, value in (call.constants | lists).items()}
        for node in map(Node.of, call.ops):
            specs.update(zip(node.outputs, infer_node(node, specs, 0)))
        for result in results:
            shape = evaluated(self._shape(result.meta["val"]), examples)
            require(specs[self._tensors[result].id].shape == shape, "Tilewright's op would give another shape")

    def _entries(self, graph: fx.Graph) -> Iterator[Entry]:
        # Each Wildcard waits for the one before, so that random numbers and side effects keep their order.
        turn: list[LogicalTensor] = []
        for node in graph.nodes:
            reads = [self._tensors[x] for x in node.all_input_nodes]
            if call := self._calls.get(node):
                self.result.constants |= call.constants
                self.result.size_lists |= call.size_lists
                for op in _needed(call.ops, self.result.nodes):
                    yield Entry(op, Node.of(op), is_inner=op.outputs[0].id not in self.result.nodes)
            elif node.op == "output":
                yield from (Entry(Op(next(self._ids), END, [x], []), None) for x in reads)
            elif node.op != "placeholder" and node not in self._ours and node not in self._unused:
                reads = reads + turn
                turn = [LogicalTensor(next(self._ids))]
                op = Op(next(self._ids), WILDCARD, reads, [self._tensors[node], *turn], name=node.name)
                yield Entry(op, None, self._reasons.get(node, ""))


def _has_one_layout(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and not symbols_in([size_of(x) for x in (*value.shape, *value.stride())])


def _unflattening(node: fx.Node) -> fx.Node | None:
    """The view that gives a linear layer's result its batch axes back. Left there, it would stop fusion."""
    if str(node.target) not in _PRODUCTS or len(node.users) != 1:
        return None
    (view,) = node.users
    if str(view.target) not in _VIEWS or any(x.meta["val"].ndim > 1 for x in node.args[:-2]):  # type: ignore[union-attr, unused-ignore]
        return None
    before, after = ([size_of(size) for size in x.meta["val"].shape[-1:]] for x in (node, view))
    return view if before == after else None


def _results(node: fx.Node) -> dict[fx.Node, Any]:
    """The nodes that hold the node's results, each with the number of its result."""
    if isinstance(node.meta.get("val"), torch.Tensor):
        return {_unflattening(node) or node: 0}
    require(all(user.target is operator.getitem for user in node.users), "its results are used as a list")
    return {user: user.args[1] for user in node.users}


def _needed(ops: list[Op], named: Collection[int]) -> list[Op]:
    """The ops that lead to `named` tensors. A result that no FX node picks would count as a partition's output."""
    kept = []
    read = set[int]()
    for op in reversed(ops):
        if any(x.id in named or x.id in read for x in op.outputs):
            kept.append(op)
            read.update(x.id for x in op.reads)
    return kept[::-1]
