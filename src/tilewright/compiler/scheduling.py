"""Turns a program into a schedule: its units in turn, with jumps for its branches and its loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple, TypeGuard

from tilewright.compiler.assembler import Assembler, UnitProgram
from tilewright.compiler.control_flow import If, bound, needed_values, value_reads
from tilewright.compiler.cuts import Piece, cut
from tilewright.compiler.dynamic_step import BodyRunner, DynamicStep, step_of
from tilewright.compiler.loops import BatchedScan, Loop, NoIterations, Scan, empty_stack, is_complete
from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Node, Program
from tilewright.errors import Error
from tilewright.runtime.schedule import Schedule
from tilewright.runtime.walker.words import Opcode
from tilewright.sizes.classes import StatedShape, is_fixed


class Scheduled(NamedTuple):
    schedule: Schedule
    programs: Sequence[UnitProgram]
    """The program of each of the schedule's units."""
    dynamic_steps: Sequence[DynamicStep]
    """The op behind each of the schedule's host steps."""


def is_scheduled(operator: object) -> TypeGuard[If | Loop | Scan]:
    """Whether an op becomes jumps in the schedule. Any other that no unit can hold is a host step."""
    return isinstance(operator, If | Loop | Scan) and not isinstance(operator, BatchedScan)


class _Context(NamedTuple):
    """What all the blocks of one schedule share."""

    code: Assembler
    results: set[int]
    """The registers of the model's results, which are row-major."""
    fresh_ids: Iterator[int]
    exact: bool
    compile_body: Callable[[Program], BodyRunner]


def make_schedule(program: Program, exact: bool, compile_body: Callable[[Program], BodyRunner]) -> Scheduled:
    """Schedule a model. `compile_body` compiles the subgraph of an op that runs as a host step."""
    code = Assembler()
    inputs = code.new_registers(len(program.inputs))
    results = code.new_registers(len(program.outputs))
    context = _Context(code, set(results), count(program.unused_id()), exact, compile_body)
    _Block(context, program, inputs, results).emit()
    return Scheduled(code.schedule(len(inputs), results), code.programs, code.dynamic_steps)


class _Block:
    """The model, a branch or a loop's body, which reads the registers `inputs` and writes `outputs`.

    The values of the input tensors in `given` are known while planning.
    """

    def __init__(
        self,
        context: _Context,
        program: Program,
        inputs: Sequence[int],
        outputs: Sequence[int],
        given: Collection[int] = (),
    ) -> None:
        self._context = context
        self._code = context.code
        self._program = program
        self._outputs = outputs
        self._pieces, self._known = cut(program, count(program.unused_id()), given)
        self._registers = dict(zip(program.inputs, inputs))
        self._destinations = dict(reversed(list(zip(program.outputs, outputs))))
        self._shapes = dict(program.stated_shapes)
        self._last_readers = {x: number for number, piece in enumerate(self._pieces) for x in _reads(piece)}

    def emit(self) -> list[bool]:
        """Emit the block's instructions, and tell which of its outputs have the same shape in every run."""
        kept = {*self._program.inputs, *self._program.outputs}
        for number, piece in enumerate(self._pieces):
            if isinstance(piece, list):
                made = self._emit_unit(piece, number)
            else:
                made = piece.outputs
                self._emit_between(piece)
            for tensor in dict.fromkeys([*_reads(piece), *made]):
                is_spent = tensor not in kept and self._last_readers.get(tensor, number) == number
                if is_spent and tensor in self._registers:
                    self._code.clear(self._registers.pop(tensor))
        for tensor, register in zip(self._program.outputs, self._outputs):
            if (source := self._register_of(tensor)) != register:
                self._code.move([register], [source])
        return list(map(self._is_fixed, self._program.outputs))

    def _is_fixed(self, tensor: int) -> bool:
        return tensor in self._program.constants or is_fixed(self._shapes.get(tensor))

    def _register_of(self, tensor: int) -> int:
        if tensor not in self._program.constants:
            return self._registers[tensor]
        register = self._code.new_register()
        self._code.load(register, self._program.constants[tensor])
        return register

    def _registers_for(self, results: Sequence[int]) -> list[int]:
        """Assign registers to new tensors. An output of the block gets the register that the block has to write."""
        for tensor in results:
            is_output = tensor in self._destinations
            self._registers[tensor] = self._destinations[tensor] if is_output else self._code.new_register()
        return [self._registers[tensor] for tensor in results]

    def _emit_unit(self, nodes: list[Node], number: int) -> tuple[int, ...]:
        """Emit the unit that is piece `number`. Returns its tensors that later pieces read, or that leave the block."""
        made = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
        outputs = tuple(x for x in made if x in self._destinations or self._last_readers.get(x, number) > number)
        nodes = list(Program(tuple(nodes), (), outputs).pruned().nodes)
        reads = [tensor for tensor in dict.fromkeys(_reads(nodes)) if tensor not in made]
        constants = {tensor: self._program.constants[tensor] for tensor in reads if tensor in self._program.constants}
        inputs = tuple(sorted((tensor for tensor in reads if tensor not in constants), key=self._registers.__getitem__))
        needed = needed_values(nodes)
        pinned = [tensor for tensor in inputs if tensor in needed]
        # An input whose value sets a shape counts as fixed only if that value is known too. Else it may vary by run.
        shapes = {x: self._shapes[x] for x in inputs if x in self._shapes and (x not in needed or x in self._known)}
        for node in nodes:
            if all(map(self._is_fixed, node.reads)) and self._known.issuperset(value_reads(node)):
                self._shapes.update(dict.fromkeys(node.outputs, "fixed"))
        if outputs:
            program = Program(tuple(nodes), inputs, outputs, constants, shapes)
            registers = self._registers_for(outputs)
            unit = UnitProgram(program, any_layout=self._context.results.isdisjoint(registers))
            self._code.run(unit, pinned, [self._registers[x] for x in inputs], registers)
        return outputs

    def _emit_between(self, node: Node) -> None:
        operator = node.operator
        if not is_scheduled(operator):
            dynamic = DynamicStep(node, self._program.constants, self._context.compile_body)
            self._code.host(dynamic, [self._registers[x] for x in dynamic.reads], self._registers_for(node.outputs))
        elif isinstance(operator, If):
            self._emit_if(node, operator)
        elif isinstance(operator, Loop):
            self._emit_loop(node, operator)
        else:
            self._emit_scan(node, operator)

    def _inner_block(
        self,
        body: Program,
        own_inputs: Sequence[int],
        captured: Sequence[int],
        outputs: Sequence[int],
        fixed_inputs: Collection[int] = (),
    ) -> _Block:
        """The block of a branch or a loop's body.

        `own_inputs` and `outputs` are registers, and `captured` are tensors of this block. The `fixed_inputs`, among
        the `own_inputs`, have the same shape in every run.
        """
        program = bound(body, captured, self._program.constants, self._context.fresh_ids)
        outer = program.inputs[len(own_inputs) :]
        shapes: dict[int, StatedShape] = {tensor: self._shapes[tensor] for tensor in outer if tensor in self._shapes}
        shapes.update((x, "fixed") for x, register in zip(program.inputs, own_inputs) if register in fixed_inputs)
        program = replace(program, outputs=program.outputs[: len(outputs)], stated_shapes=shapes)
        # A block that never runs need not be valid. If it does run, lowering it meets the same error.
        with contextlib.suppress(Error):
            program = optimise(program, self._context.exact)
        registers = [*own_inputs, *(self._registers[tensor] for tensor in outer)]
        return _Block(self._context, program, registers, outputs, self._known.intersection(outer))

    def _emit_if(self, node: Node, operator: If) -> None:
        code = self._code
        condition, *captured = node.reads
        outputs = self._registers_for(node.outputs)
        with code.scope(node):
            to_else = code.jump_ahead(Opcode.JUMP_UNLESS, self._register_of(condition))
        then_fixed = self._inner_block(operator.then_branch, (), captured, outputs).emit()
        to_end = code.jump_ahead(Opcode.JUMP)
        code.land(to_else)
        else_fixed = self._inner_block(operator.else_branch, (), captured, outputs).emit()
        code.land(to_end)
        # An output that is fixed in both branches has at most two shapes, so each can have a template of its own.
        self._shapes.update((x, "fixed") for x, *fixed in zip(node.outputs, then_fixed, else_fixed) if all(fixed))

    def _emit_loop(self, node: Node, operator: Loop) -> None:
        code = self._code
        own, captured = operator.split(node.reads)
        with code.scope(node), code.loop(step_of(node, self._program.constants, "loop")) as counter:
            trip_count, *initial = map(self._register_of, own)
            carried = code.new_registers(len(initial))
            code.move(carried, initial)
            if operator.condition_shape is not None:
                code.emit(Opcode.RANK, carried[0], initial[0], len(operator.condition_shape))
            iteration = code.new_register()
            head = code.position
            code.emit(Opcode.COUNT, iteration, counter, len(operator.counter_shape))
            exits = [code.jump_ahead(Opcode.JUMP_AT_COUNT, counter, trip_count)]
            exits.append(code.jump_ahead(Opcode.JUMP_UNLESS, carried[0]))
            stacks = self._emit_iteration(operator, counter, [iteration, *carried], carried, captured, [iteration])
            code.emit(Opcode.REPEAT, head, counter)
            code.land(*exits)
            self._emit_empty_stacks(node, operator, counter, [iteration, *carried], 0, stacks)
            code.move(self._registers_for(node.outputs), [*carried[1:], *stacks])
            code.clear(iteration, *carried, *stacks)

    def _emit_scan(self, node: Node, operator: Scan) -> None:
        code = self._code
        own, captured = operator.split(node.reads)
        states = len(own) - len(operator.input_axes)
        with code.scope(node), code.loop(step_of(node, self._program.constants, "loop")) as counter:
            given = list(map(self._register_of, own))
            carried = code.new_registers(states)
            code.move(carried, given)
            scanned, items = (code.new_registers(len(operator.input_axes)) for _ in range(2))
            for view, source, axis, reverses in zip(
                scanned, given[states:], operator.input_axes, operator.reversed_inputs
            ):
                code.emit(Opcode.MOVE_AXIS, view, source, axis, 0, reverses)
                code.emit(Opcode.SAME_LENGTH, scanned[0], view)
            head = code.position
            to_end = code.jump_ahead(Opcode.JUMP_AT_LENGTH, counter, scanned[0])
            for item, view in zip(items, scanned):
                code.emit(Opcode.ITEM, item, view, counter)
            fixed_items = [item for item, tensor in zip(items, own[states:]) if self._is_fixed(tensor)]
            stacks = self._emit_iteration(operator, counter, [*carried, *items], carried, captured, fixed_items)
            code.emit(Opcode.REPEAT, head, counter)
            code.land(to_end)
            self._emit_empty_stacks(node, operator, counter, [*carried, *scanned], len(scanned), stacks)
            outputs = self._registers_for(node.outputs)
            code.move(outputs, carried)
            for out, stack, axis, reverses in zip(
                outputs[states:], stacks, operator.output_axes, operator.reversed_outputs
            ):
                code.emit(Opcode.MOVE_AXIS, out, stack, 0, axis, reverses)
            code.clear(*carried, *scanned, *items, *stacks)

    def _emit_iteration(
        self,
        operator: Loop | Scan,
        counter: int,
        inputs: Sequence[int],
        carried: Sequence[int],
        captured: Sequence[int],
        fixed_inputs: Collection[int],
    ) -> list[int]:
        """Emit the body, whose first outputs are `carried` to the next iteration. Returns the scan outputs' stacks."""
        code = self._code
        outputs = code.new_registers(len(operator.body.outputs))
        stacks = code.new_registers(len(operator.scan_outputs))
        with code.scope("iteration", counter):
            self._inner_block(operator.body, inputs, captured, outputs, fixed_inputs).emit()
        for stack, item in zip(stacks, outputs[len(carried) :]):
            code.emit(Opcode.APPEND, stack, item, counter)
        code.move(carried, outputs)
        code.clear(*outputs)
        return stacks

    def _emit_empty_stacks(
        self,
        node: Node,
        operator: Loop | Scan,
        counter: int,
        inputs: Sequence[int],
        scanned: int,
        stacks: Sequence[int],
    ) -> None:
        """Make the scan outputs of a loop that has had no iteration.

        The last `scanned` of the `inputs` are the tensors that a Scan steps through, and not their items.
        """
        code = self._code
        to_end = code.jump_ahead(Opcode.JUMP_IF_STARTED, counter)
        if all(map(is_complete, operator.scan_outputs)):
            for stack, declared in zip(stacks, operator.scan_outputs):
                code.load(stack, empty_stack(declared))
        else:
            trial = NoIterations(
                body=operator.body, captured=operator.captured, scan_outputs=operator.scan_outputs, scanned=scanned
            )
            own_ids = [-1 - number for number in range(len(inputs))]
            reads = (*own_ids, *operator.split(node.reads)[1])
            dynamic = DynamicStep(
                node._replace(operator=trial, inputs=reads), self._program.constants, self._context.compile_body
            )
            code.host(dynamic, [*inputs, *(self._registers[x] for x in dynamic.reads[len(inputs) :])], stacks)
        code.land(to_end)


def _reads(piece: Piece) -> list[int]:
    return [tensor for node in piece for tensor in node.reads] if isinstance(piece, list) else piece.reads
