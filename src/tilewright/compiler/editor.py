"""The graph editor, through which every pass reads and changes a program.

A pass is a function of an `Editor`. It visits nodes, or the matches of a pattern, and adds what replaces them:

    for node in editor.visit(Identity):
        editor.replace_uses(node.outputs[0], node.reads[0])

A pass deletes nothing: a node goes when its results lose their last use. No edit costs more than the nodes it touches.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from types import UnionType

import numpy as np

from tilewright.compiler.inference import infer_node
from tilewright.compiler.matching import Match, Pattern
from tilewright.compiler.program import Node, Program
from tilewright.op import Op
from tilewright.ops.operator import Operator, Spec
from tilewright.runtime.array import Array, Shape
from tilewright.support import dump

Pass = Callable[["Editor"], None]
Input = int | np.ndarray | np.generic | None
"""A tensor's id, the value of a new constant, or None for an input that is left out."""
Kinds = type | UnionType | tuple[type, ...]
"""Classes of operators, as `isinstance` takes them."""
Derived = dict[Hashable, Array]
"""Constants that passes have made from a program's weights. All classes of sizes share them, and their packing.

A key names weights and ranges of their channels, and no size of a map, so the program bounds the number of keys.
"""

MOST_OPS = 128
"""A node names at most this many of the ops that it stands for. Else merging a long chain would take quadratic time."""

_Place = tuple[float, ...]
"""Sorts the nodes into running order. Node i is at (i, 0), and a longer or a larger tuple fits between two nodes."""
_START: _Place = (-1, 0)
_END: _Place = (math.inf, 0)
"""The place at which the program's outputs are used."""


class Editor:
    """A program that is being edited, with each tensor's writer and uses, which are always up to date.

    After inference the editor is given `specs`, and keeps them up to date too. It then holds only the nodes that run:
    a tensor whose value is known has a spec, but no writer.
    """

    def __init__(
        self, program: Program, specs: Mapping[int, Spec] | None = None, derived: Derived | None = None
    ) -> None:
        self.constants = dict(program.constants)
        """The value of each tensor that is the same in all runs, at all sizes."""
        self.specs = dict(specs or {})
        """The type and shape of each tensor. It is empty before inference."""
        self.derived_arrays: dict[int, Array] = {}
        """The shared array of each tensor that `derive` has given."""
        self.outputs = list(program.outputs)
        self._given = program
        self._is_shaped = specs is not None
        self._derived = {} if derived is None else derived
        self._constant_keys: dict[int, Hashable] = {tensor: tensor for tensor in program.constants}
        self._ids = count(max(program.unused_id(), max(self.specs, default=0) + 1))
        self._serials = count(1)
        self._pass_numbers = count()
        self._visited: _Place = _START
        """The place of the visited node. New nodes go just before it."""
        if specs is not None:
            running = tuple(node for node in program.nodes if specs[node.outputs[0]].value is None)
            program = replace(program, nodes=running)
        self._index(program.pruned().nodes)
        self._is_checked = True
        self._dump("given")

    def run(self, *passes: Pass) -> None:
        """Run each pass, and then check the graph and dump it."""
        for rewrite in passes:
            rewrite(self)
            self._settle()
            if not self._is_checked:
                self._check(rewrite.__name__)
            self._dump(rewrite.__name__)

    def program(self) -> Program:
        """The program as it is now."""
        constants = {tensor: value for tensor, value in self.constants.items() if self._uses.get(tensor)}
        return replace(self._given, nodes=tuple(self.nodes()), outputs=tuple(self.outputs), constants=constants)

    # Reading

    def nodes(self, kinds: Kinds = Operator) -> list[Node]:
        """The nodes of these kinds, in running order."""
        return [self._node(place) for place in self._places(kinds)]

    def writer(self, tensor: int, kinds: Kinds = Operator) -> Node | None:
        """The node that writes `tensor`, if it is of one of these kinds."""
        place = self._writers.get(tensor)
        return self._node(place) if place is not None and isinstance(self._nodes[place].operator, kinds) else None

    def sole_writer(self, tensor: int, kinds: Kinds = Operator) -> Node | None:
        """As `writer`, but only if `tensor` has no second use, so that the writer goes when the reader does."""
        return self.writer(tensor, kinds) if self.use_count(tensor) <= 1 else None

    def use_count(self, tensor: int) -> int:
        """How many inputs of nodes, and outputs of the program, are `tensor`."""
        return len(self._uses.get(tensor, ()))

    def readers(self, tensor: int) -> list[Node | None]:
        """The node of each use of `tensor`, in running order. None stands for an output of the program."""
        return [None if place == _END else self._node(place) for place, _ in sorted(self._uses.get(tensor, ()))]

    def only_reader(self, tensor: int) -> Node | None:
        """The node that reads `tensor`, if that is the tensor's only use."""
        return self.readers(tensor)[0] if self.use_count(tensor) == 1 else None

    def is_closed(self, nodes: Collection[Node], result: int) -> bool:
        """Whether `result` is the only tensor of these nodes that is used outside them."""
        reads = Counter(tensor for node in nodes for tensor in node.reads)
        return all(x == result or self.use_count(x) == reads[x] for node in nodes for x in node.outputs)

    def in_order(self, tensors: Collection[int]) -> list[Node]:
        """The writers of these tensors, each once, in running order."""
        return [self._node(place) for place in sorted({self._writers[tensor] for tensor in tensors})]

    def is_constant(self, tensor: int) -> bool:
        return tensor in self.constants

    def rank(self, tensor: int) -> int | None:
        """The tensor's rank. Before inference, it is known only for constants and for inputs with a stated shape."""
        if tensor in self.specs:
            return self.specs[tensor].rank
        if tensor in self.constants:
            return self.constants[tensor].ndim
        shape = self._given.stated_shapes.get(tensor)
        return len(shape) if isinstance(shape, tuple) and tensor in self._given.inputs else None

    # Visiting

    def visit(self, kinds: Kinds = Operator, *, backward: bool = False) -> Iterator[Node]:
        """Each node of these kinds that is still there when its turn comes. Visits do not nest.

        New nodes go just before the visited one, and are not visited. Whatever has no use when a turn ends is removed.
        """
        self._settle()
        places = self._places(kinds)
        for place in reversed(places) if backward else places:
            if place in self._nodes:
                self._visited = place
                yield self._node(place)
                self._remove_unused()

    def matches(self, *patterns: Pattern) -> Iterator[Match]:
        """Visit each match whose inner tensors have no other use. Later nodes come first, so that a match is whole.

        At each node the patterns are tried in order, until the pass replaces a match.
        """
        kinds = {kind for pattern in patterns for kind in pattern.kinds}
        for node in self.visit(tuple(kinds), backward=True):
            result = node.outputs[0]
            for match in (match for pattern in patterns for match in pattern.matches(result, Match(self, pattern))):
                if self.is_closed(match.nodes, result):
                    yield match
                    if self._visited not in self._nodes or not self.use_count(result):
                        break

    # Editing

    def add(
        self, operator: Operator, inputs: Sequence[Input], ops: tuple[Op, ...], output: int | Spec | None = None
    ) -> int:
        """Add a node that stands for `ops`, and give its one output.

        `output` is an existing tensor, whose writer the node replaces, or the spec of a new tensor. By default the
        output is a new tensor, whose spec, if the editor has specs, follows from the operator's `infer`.
        """
        tensor = self.new_tensor(output) if output is None or isinstance(output, Spec) else output
        node = Node(operator, self.tensors(inputs), (tensor,), ops)
        if self._is_shaped and output is None:
            self.specs[tensor] = infer_node(node, self.specs, 0)[0]._replace(value=None)
        self.insert(node)
        return tensor

    def replace(self, old: Node | Match, operator: Operator, inputs: Sequence[Input]) -> None:
        """Let one new node write the outputs of the visited node or match."""
        self.insert(Node(operator, self.tensors(inputs), old.outputs, old.ops))

    def insert(self, node: Node) -> None:
        """Add a node with any number of outputs. It replaces their present writers."""
        self._insert(node, (self._visited[0] - 1, next(self._serials)))

    def add_view(self, operator: Operator, x: int, shape: Shape, ops: tuple[Op, ...]) -> int:
        """Add a view of `x` right after the writer of `x`. Any later, it could come between the layers of a band."""
        view = self.new_tensor(Spec(self.specs[x].dtype, shape))
        self._insert(Node(operator, (x,), (view,), ops), (*self._writers.get(x, _START), next(self._serials)))
        return view

    def replace_uses(self, tensor: int, other: int, where: Callable[[Node], bool] | None = None) -> None:
        """Let the readers of `tensor` read `other`, which must be written before them. `where` picks some readers.

        The program's outputs follow too, except with `where`, or after inference, when their ids are fixed.
        """
        for use in list(self._uses[tensor]):
            place, number = use
            if place == _END and where is None and not self._is_shaped:
                self.outputs[number] = other
            elif place != _END and (where is None or where(self._node(place))):
                self._new_inputs.setdefault(place, {})[number] = other
            else:
                continue
            self._uses[tensor].remove(use)
            self._uses[other].add(use)
            self._note_edit([tensor])

    def set_constant(self, tensor: int, value: np.ndarray) -> None:
        """Make `tensor` a constant. Its writer, if it has one, is removed."""
        if tensor in self._writers:
            self._remove(self._writers[tensor])
        self.constants[tensor] = value
        if self._is_shaped:
            self.specs[tensor] = Spec.of(value)
            self._constant_keys[tensor] = (value.dtype, value.shape, value.tobytes())

    def derive(self, function: Callable[..., np.ndarray], constants: Sequence[int], *options: Hashable) -> int:
        """The constant function(*values of `constants`, *options), computed only once for all classes of sizes."""
        key = (function, tuple(self._constant_keys[tensor] for tensor in constants), options)
        if key not in self._derived:
            with np.errstate(all="ignore"):
                value = function(*(np.asarray(self.constants[tensor]) for tensor in constants), *options)
            self._derived.setdefault(key, Array.of(value))  # Another thread may have done the same meanwhile.
        array = self._derived[key]
        assert array.buffer.data is not None
        tensor = self.new_tensor(Spec.of(array.buffer.data))
        self.constants[tensor] = array.buffer.data
        self.derived_arrays[tensor] = array
        self._constant_keys[tensor] = array.buffer
        return tensor

    def new_tensor(self, spec: Spec | None = None) -> int:
        tensor = next(self._ids)
        if spec is not None:
            self.specs[tensor] = spec
        return tensor

    def tensors(self, inputs: Sequence[Input]) -> tuple[int | None, ...]:
        """The ids of these inputs. Each array becomes a new constant, as does each NumPy scalar."""
        return tuple(x if x is None or isinstance(x, int) else self._new_constant(np.asarray(x)) for x in inputs)

    # Bookkeeping

    def _index(self, nodes: Sequence[Node]) -> None:
        """Start afresh from these nodes, and forget the constants that they do not use."""
        self._nodes: dict[_Place, Node] = {}
        self._writers: dict[int, _Place] = {}
        self._uses: dict[int, set[tuple[_Place, int]]] = defaultdict(set)
        """For each tensor, the place of each reader and the number of the input."""
        self._new_inputs: dict[_Place, dict[int, int]] = {}
        """Inputs that change when their node is next read, so that a wide Concat is not copied for each of them."""
        self._maybe_unused: list[int] = []
        self._visited = (len(nodes), 0)
        self._is_settled = True
        for position, node in enumerate(nodes):
            self._link(node, (position, 0))
        for number, tensor in enumerate(self.outputs):
            self._uses[tensor].add((_END, number))
        for tensor in self.constants.keys() - self._uses.keys():
            del self.constants[tensor]

    def _settle(self) -> None:
        if not self._is_settled:
            self._remove_unused()
            self._index(self.nodes())

    def _places(self, kinds: Kinds) -> list[_Place]:
        return sorted([place for place, node in self._nodes.items() if isinstance(node.operator, kinds)])

    def _node(self, place: _Place) -> Node:
        node = self._nodes[place]
        if changes := self._new_inputs.pop(place, None):
            inputs = tuple(changes.get(number, tensor) for number, tensor in enumerate(node.inputs))
            node = self._nodes[place] = node._replace(inputs=inputs)
        return node

    def _new_constant(self, value: np.ndarray) -> int:
        tensor = self.new_tensor()
        self.set_constant(tensor, value)
        return tensor

    def _insert(self, node: Node, place: _Place) -> None:
        for tensor in node.outputs:
            if tensor in self._writers:
                self._remove(self._writers[tensor])
        self._link(node if len(node.ops) <= MOST_OPS else node._replace(ops=node.ops[:MOST_OPS]), place)
        self._note_edit(node.outputs[:1])

    def _link(self, node: Node, place: _Place) -> None:
        self._nodes[place] = node
        for output in node.outputs:
            self._writers[output] = place
        for number, tensor in enumerate(node.inputs):
            if tensor is not None:
                self._uses[tensor].add((place, number))

    def _remove(self, place: _Place) -> None:
        node = self._node(place)
        del self._nodes[place]
        for output in node.outputs:
            del self._writers[output]
        for number, tensor in enumerate(node.inputs):
            if tensor is not None:
                self._uses[tensor].remove((place, number))
        self._note_edit(node.reads)

    def _note_edit(self, maybe_unused: Sequence[int]) -> None:
        self._maybe_unused += maybe_unused
        self._is_settled = False
        self._is_checked = False

    def _remove_unused(self) -> None:
        while self._maybe_unused:
            places = {self._writers[x] for x in self._maybe_unused if x in self._writers and not self.use_count(x)}
            self._maybe_unused = []
            for place in places:
                if not any(map(self.use_count, self._nodes[place].outputs)):
                    self._remove(place)

    def _check(self, pass_name: str) -> None:
        known = [
            tensor for tensor, spec in self.specs.items() if spec.value is not None and tensor not in self._writers
        ]
        try:
            self.program().check(known)
            assert not self._is_shaped or self._writers.keys() <= self.specs.keys(), "a tensor has no spec"
        except AssertionError as error:
            raise AssertionError(f"The pass {pass_name} broke the graph: {error}.") from None
        self._is_checked = True

    def _dump(self, pass_name: str) -> None:
        name = f"{'shaped' if self._is_shaped else 'graph'}-{next(self._pass_numbers)}-{pass_name}.txt"
        dump.write(name, lambda: self.program().text(self.specs))
