"""Generates seeded models of nested If, Loop and Scan, which pass tensors and sequences around.

Every value is a small integer, so any two engines give the same bits.
"""

import itertools
import random
from enum import Enum, auto

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Kind(Enum):
    LIKE_X = auto()
    """A matrix with the shape of the model's input `x`."""
    MATRIX = auto()
    """Any number of rows of four floats."""
    ROW = auto()
    INTEGER = auto()
    BOOLEAN = auto()
    SEQUENCE = auto()
    """A sequence of at least one matrix."""


INPUTS = {"x": Kind.LIKE_X, "y": Kind.MATRIX, "row": Kind.ROW, "count": Kind.INTEGER, "flag": Kind.BOOLEAN}
TENSOR_TYPES = {
    Kind.LIKE_X: (TensorProto.FLOAT, [None, 4]),
    Kind.MATRIX: (TensorProto.FLOAT, [None, 4]),
    Kind.ROW: (TensorProto.FLOAT, [4]),
    Kind.INTEGER: (TensorProto.INT64, []),
    Kind.BOOLEAN: (TensorProto.BOOL, []),
}
# The chance that a step is an If, a Loop or a Scan, at each depth of nesting.
NESTING_CHANCES = (0.5, 0.25, 0)


def value_info(name, kind):
    if kind is Kind.SEQUENCE:
        return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)
    return helper.make_tensor_value_info(name, *TENSOR_TYPES[kind])


class Scope:
    """One graph or subgraph under construction. `values` lists, by kind, the names that its nodes may read."""

    def __init__(self, rng, names, values, depth=0):
        self.rng = rng
        self.names = names
        self.values = {kind: list(values.get(kind, ())) for kind in Kind}
        self.depth = depth
        self.inputs = []
        self.nodes = []

    def add_input(self, kind, name=None):
        name = name or next(self.names)
        self.inputs.append(value_info(name, kind))
        self.values[kind].append(name)
        return name

    def subgraph(self, input_kinds=()):
        """A nested scope, with a few random steps in it."""
        inner = Scope(self.rng, self.names, self.values, self.depth + 1)
        for kind in input_kinds:
            inner.add_input(kind)
        inner.add_steps(self.rng.randint(0, 3))
        return inner

    def graph(self, outputs):
        """The finished graph. Each output is a name and its kind."""
        infos = [value_info(self.op("Identity", name), kind) for name, kind in outputs]
        return helper.make_graph(self.nodes, "graph", self.inputs, infos)

    def op(self, op_type, *inputs, **attributes):
        output = next(self.names)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, value, dtype=np.int64):
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    # Choosing and making values

    def random_kinds(self):
        return self.rng.choices([*Kind, Kind.MATRIX], k=self.rng.randint(1, 3))

    def pick(self, kind):
        """A value of this kind: often the newest, mostly some existing one, and now and then a new one."""
        existing = self.values[kind]
        if kind is Kind.MATRIX:
            existing = self.values[Kind.LIKE_X] + existing
        if not existing or self.rng.random() < 0.1:
            return self.make(kind)
        return existing[-1] if self.rng.random() < 0.3 else self.rng.choice(existing)

    def picks(self, kinds):
        return [(self.pick(kind), kind) for kind in kinds]

    def make(self, kind):
        recipes = {
            Kind.LIKE_X: self.like_x_recipes,
            Kind.MATRIX: self.matrix_recipes,
            Kind.ROW: self.row_recipes,
            Kind.INTEGER: self.integer_recipes,
            Kind.BOOLEAN: self.boolean_recipes,
            Kind.SEQUENCE: self.sequence_recipes,
        }
        name = self.rng.choice(recipes[kind]())()
        self.values[kind].append(name)
        return name

    def like_x_recipes(self):
        op, pick = self.op, self.pick
        return [
            lambda: op("Neg", pick(Kind.LIKE_X)),
            lambda: op("Add", pick(Kind.LIKE_X), pick(Kind.LIKE_X)),
            lambda: op("Sub", pick(Kind.LIKE_X), pick(Kind.ROW)),
            lambda: op("Add", pick(Kind.LIKE_X), op("Cast", pick(Kind.INTEGER), to=TensorProto.FLOAT)),
            lambda: op("Expand", pick(Kind.ROW), op("Shape", pick(Kind.LIKE_X))),
            lambda: op("Reshape", self.flattened(pick(Kind.LIKE_X)), op("Shape", pick(Kind.LIKE_X)), allowzero=1),
        ]

    def matrix_recipes(self):
        op, pick, constant = self.op, self.pick, self.constant
        return [
            lambda: constant(np.arange(8).reshape(2, 4) - 3, np.float32),
            lambda: op("Neg", pick(Kind.MATRIX)),
            lambda: op("Transpose", op("Neg", op("Transpose", pick(Kind.MATRIX)))),
            lambda: op("Concat", pick(Kind.MATRIX), self.sliced(pick(Kind.MATRIX), 0, 2), axis=0),
            lambda: self.sliced(pick(Kind.MATRIX), -1, -99, step=-1),
            lambda: op("Slice", pick(Kind.MATRIX), self.small_size(), constant([99])),
            lambda: op("Expand", pick(Kind.ROW), op("Concat", self.small_size(), constant([4]), axis=0)),
            lambda: self.positive_rows(pick(Kind.MATRIX)),
            lambda: op("ConcatFromSequence", pick(Kind.SEQUENCE), axis=0),
            lambda: op("SequenceAt", pick(Kind.SEQUENCE), constant(-1)),
        ]

    def row_recipes(self):
        return [
            lambda: self.constant([self.rng.randint(-3, 3) for _ in range(4)], np.float32),
            lambda: self.op("Add", self.pick(Kind.ROW), self.pick(Kind.ROW)),
            lambda: self.item(self.nonempty_matrix(), 0),
        ]

    def integer_recipes(self):
        return [
            lambda: self.constant(self.rng.randint(0, 3)),
            lambda: self.row_count(self.pick(Kind.MATRIX)),
            lambda: self.op("Sub", self.pick(Kind.INTEGER), self.pick(Kind.INTEGER)),
            lambda: self.op("SequenceLength", self.pick(Kind.SEQUENCE)),
            lambda: self.op("Cast", self.item(self.pick(Kind.ROW), 1), to=TensorProto.INT64),
        ]

    def boolean_recipes(self):
        return [
            lambda: self.constant(self.rng.random() < 0.5, bool),
            lambda: self.condition_on_shape(self.pick(Kind.MATRIX)),
            lambda: self.op("Greater", self.pick(Kind.INTEGER), self.constant(1)),
            lambda: self.is_positive(self.item(self.pick(Kind.ROW), 2)),
        ]

    def sequence_recipes(self):
        return [
            lambda: self.op("SequenceConstruct", self.pick(Kind.MATRIX)),
            lambda: self.op("SequenceConstruct", self.pick(Kind.MATRIX), self.pick(Kind.MATRIX)),
            lambda: self.op("SequenceInsert", self.pick(Kind.SEQUENCE), self.pick(Kind.MATRIX)),
        ]

    def item(self, x, index, axis=0):
        return self.op("Gather", x, self.constant(index), axis=axis)

    def sliced(self, matrix, start, stop, step=1):
        return self.op("Slice", matrix, *(self.constant([number]) for number in (start, stop, 0, step)))

    def flattened(self, x):
        return self.op("Reshape", x, self.constant([-1]))

    def is_positive(self, x):
        return self.op("Greater", x, self.constant(0, np.float32))

    def row_count(self, matrix):
        return self.item(self.op("Shape", matrix), 0)

    def condition_on_shape(self, matrix):
        return self.op("Greater", self.row_count(matrix), self.constant(self.rng.randint(0, 3)))

    def small_size(self):
        """A list of one size from 0 to 3."""
        return self.op("Min", self.op("Abs", self.pick(Kind.INTEGER)), self.constant([3]))

    def positive_rows(self, matrix):
        """The rows that start with a positive number. Only the data says how many there are."""
        positions = self.op("NonZero", self.is_positive(self.item(matrix, 0, axis=1)))
        return self.op("Gather", matrix, self.flattened(positions))

    def nonempty_matrix(self):
        return self.op("Concat", self.pick(Kind.MATRIX), self.constant([[1, -2, 0, 3]], np.float32), axis=0)

    # Control flow

    def add_steps(self, count):
        for _ in range(count):
            if self.rng.random() < NESTING_CHANCES[self.depth]:
                self.rng.choice([self.add_random_if, self.add_random_if, self.add_loop, self.add_scan])()
            else:
                self.make(self.random_kinds()[0])

    def add_control_op(self, op_type, inputs, output_kinds, **attributes):
        outputs = [next(self.names) for _ in output_kinds]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        for name, kind in zip(outputs, output_kinds):
            self.values[kind].append(name)

    def add_random_if(self):
        condition = self.make(Kind.BOOLEAN) if self.rng.random() < 0.6 else self.pick(Kind.BOOLEAN)
        self.add_if(condition, self.random_kinds())

    def add_if(self, condition, kinds):
        branches = {}
        for attribute in ("then_branch", "else_branch"):
            branch = self.subgraph()
            branches[attribute] = branch.graph(branch.picks(kinds))
        self.add_control_op("If", [condition], kinds, **branches)

    def add_loop(self):
        state_kinds = self.random_kinds()
        scan_outputs = self.rng.randint(0, 2)
        most_trips = self.op("Min", self.pick(Kind.INTEGER), self.constant(3))
        starts = self.pick(Kind.BOOLEAN) if self.rng.random() < 0.3 else self.constant(True, bool)
        inputs = [most_trips, starts, *map(self.pick, state_kinds)]
        body = self.subgraph([Kind.INTEGER, Kind.BOOLEAN, *state_kinds])
        goes_on = body.pick(Kind.BOOLEAN) if self.rng.random() < 0.3 else body.inputs[1].name
        outputs = [(goes_on, Kind.BOOLEAN), *body.picks(state_kinds + [Kind.ROW] * scan_outputs)]
        self.add_control_op("Loop", inputs, state_kinds + [Kind.MATRIX] * scan_outputs, body=body.graph(outputs))

    def add_scan(self):
        """A Scan over a matrix's rows. Its input and its output may each be transposed, and each be reversed."""
        state_kinds = self.rng.choices([Kind.ROW, Kind.ROW, Kind.INTEGER], k=self.rng.randint(1, 2))
        input_axis = self.rng.randint(0, 1)
        output_axis = self.rng.randint(0, 1)
        matrix = self.nonempty_matrix()
        inputs = [*map(self.pick, state_kinds), self.op("Transpose", matrix) if input_axis else matrix]
        body = self.subgraph([*state_kinds, Kind.ROW])
        self.add_control_op(
            "Scan",
            inputs,
            [*state_kinds, Kind.MATRIX],
            body=body.graph(body.picks([*state_kinds, Kind.ROW])),
            num_scan_inputs=1,
            scan_input_axes=[input_axis],
            scan_output_axes=[output_axis],
            scan_input_directions=[self.rng.randint(0, 1)],
            scan_output_directions=[self.rng.randint(0, 1)],
        )
        if output_axis:
            matrices = self.values[Kind.MATRIX]
            matrices[-1] = self.op("Transpose", matrices[-1])


def random_model(seed):
    """A model of the `INPUTS`. For every fourth seed, it starts with an If on a shape that gives a sequence."""
    scope = Scope(random.Random(seed), (f"t{number}" for number in itertools.count()), {})
    for name, kind in INPUTS.items():
        scope.add_input(kind, name)
    outputs = []
    if seed % 4 == 0:
        scope.add_if(scope.condition_on_shape("x"), [Kind.SEQUENCE])
        outputs.append((scope.values[Kind.SEQUENCE][-1], Kind.SEQUENCE))
    scope.add_steps(scope.rng.randint(2, 5))
    outputs += [(names[-1], kind) for kind, names in scope.values.items() if names]
    outputs += scope.picks(scope.random_kinds())
    return helper.make_model(scope.graph(outputs), opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
