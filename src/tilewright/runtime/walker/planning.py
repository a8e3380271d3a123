"""Finds the template that admits a unit's operands, and makes its plan by filling in the sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.jit import INT64, Builder, Index, Value, View
from tilewright.runtime.walker.memory import State, Tensor, copy_words
from tilewright.runtime.walker.pool_words import CallWord
from tilewright.runtime.walker.words import (
    PLANS_KEPT,
    SIZE_OPERATIONS,
    BufferWord,
    FactKind,
    FactWord,
    HeadWord,
    PartKind,
    PlanWord,
    Request,
    StateWord,
    TemplateWord,
)

Operand = Callable[[Value], Tensor]
"""Gives a unit's operand by its number. The outputs follow the inputs."""


def table_of(template: View, word: TemplateWord) -> tuple[View, Value]:
    """One of a template's tables, and its number of rows."""
    return template.k.memory(template.load(word)), template.load(word + 1)


@contextmanager
def rows_of(template: View, word: TemplateWord, width: int) -> Iterator[tuple[Value, View]]:
    """Loop over one of a template's tables, giving each row's number and its words."""
    table, count = table_of(template, word)
    with template.k.loop(count) as number:
        yield number, table.moved(number * width)


class NativePlan:
    """The parts of the plan that a workspace keeps for a template."""

    def __init__(self, state: State, template: View) -> None:
        number = template.load(TemplateWord.SERIAL) % PLANS_KEPT
        self.words = state.table(StateWord.PLANS).moved(number * int(PlanWord.WORDS))
        self.memory = self.words.moved(int(PlanWord.MEMORY))
        self.tables = self.words.moved(int(PlanWord.TABLES))
        self._template = template

    @property
    def has_finished(self) -> Value:
        """Whether the kept plan is this template's, and has run to its end, so that its tables are filled."""
        return self.words.load(PlanWord.SERIAL).equals(self._template.load(TemplateWord.SERIAL))

    @property
    def arguments(self) -> View:
        return self.words.k.memory(self.memory.load(BufferWord.ADDRESS))

    @property
    def calls(self) -> View:
        return self.arguments.moved(table_of(self._template, TemplateWord.ARGUMENTS)[1])

    @property
    def variables(self) -> View:
        return self.calls.moved(table_of(self._template, TemplateWord.CALLS)[1] * int(CallWord.WORDS))

    @property
    def size_in_bytes(self) -> Value:
        return self.variables.moved(self._template.load(TemplateWord.VARIABLES)).address - self.arguments.address


def choose_template(state: State, templates: View, mode: Value, operand: Operand) -> View:
    """Find the first of `templates` that admits the operands, and make its plan. If none does, ask the host."""
    k = state.k
    tried = k.variable(0)
    with k.repeat() as leave_if:
        with k.when(tried.value >= templates.load(0)):
            state[StateWord.TEMPLATE] = templates.address
            state.request(Request.TEMPLATE, mode)
        tried.value += 1
        template = k.memory(templates.load(tried.value))
        with k.when(template.load(TemplateWord.MODE).equals(mode)):
            variables = template.load(TemplateWord.VARIABLES)
            slot_count = variables + sum(template.load(word + 1) for word in _TABLES_WITH_SLOTS)
            slots = k.memory(state.reserve(state.buffer(StateWord.SLOTS), 8 * slot_count))
            with k.when(_facts_hold(template, operand, slots)):
                plan = NativePlan(state, template)
                with k.when(plan.has_finished):
                    leave_if(_are_equal(k, plan.variables, slots, variables))
                with k.when(_run_size_program(template, slots)):
                    _fill_plan(state, template, plan, slots)
                    leave_if(tried.value > 0)  # Always true: the template is found.
    return k.memory(templates.load(tried.value))


_TABLES_WITH_SLOTS = (TemplateWord.CONSTANTS, TemplateWord.SIZE_PROGRAM)


def _are_equal(k: Builder, first: View, second: View, count: Value) -> Value:
    differences = k.variable(0)
    with k.loop(count) as number:
        differences.value |= first.load(number) ^ second.load(number)
    return differences.value.equals(0)


def _facts_hold(template: View, operand: Operand, slots: View) -> Value:
    """Whether the operands are of the template's class. This also stores the open sizes in the first slots."""
    k = template.k
    facts, count = table_of(template, TemplateWord.FACTS)
    held = k.variable(0)
    with k.repeat() as leave_if:
        leave_if(held.value >= count)
        fact = facts.moved(held.value * int(FactWord.WORDS))
        value = _measure(k, fact, operand(fact.load(FactWord.OPERAND)))
        leave_if((value < fact.load(FactWord.LOW)) | (value > fact.load(FactWord.HIGH)))
        with k.when(fact.load(FactWord.SLOT) >= 0):
            slots.store(fact.load(FactWord.SLOT), value=value)
        held.value += 1
    return held.value >= count


def _measure(k: Builder, fact: View, tensor: Tensor) -> Value:
    """The number that a fact bounds, such as one of the tensor's sizes or strides."""
    index = fact.load(FactWord.INDEX)
    other = fact.load(FactWord.OTHER)
    measures: dict[FactKind, Callable[[], Value]] = {
        FactKind.WORD: lambda: tensor.words.load(index),
        FactKind.STRIDE: lambda: tensor.strides.load(index) // tensor.item_bytes,
        FactKind.GAP: lambda: tensor.strides.load(index) - tensor.shape.load(other) * tensor.strides.load(other),
        FactKind.IS_ROW_MAJOR: lambda: tensor.is_row_major().astype(INT64),
        FactKind.ELEMENT: lambda: tensor.element(index),
    }
    value = k.variable(0)
    for kind, measure in measures.items():
        with k.when(fact.load(FactWord.KIND).equals(int(kind))):
            value.value = measure()
    return value.value


def _run_size_program(template: View, slots: View) -> Value:
    """Fill the slots after the variables. Returns false if a guard fails, or a result has no value in int64."""
    k = template.k
    constants, constant_count = table_of(template, TemplateWord.CONSTANTS)
    variables = template.load(TemplateWord.VARIABLES)
    copy_words(k, constants, slots.moved(variables), constant_count)
    results = slots.moved(variables + constant_count)
    program, count = table_of(template, TemplateWord.SIZE_PROGRAM)
    done = k.variable(0)
    with k.repeat() as leave_if:
        leave_if(done.value >= count)
        operation, left, right = (program.load(3 * done.value + word) for word in range(3))
        for number, name in enumerate(SIZE_OPERATIONS):
            with k.when(operation.equals(number)):
                results.store(done.value, value=_apply(k, name, slots.load(left), slots.load(right), leave_if))
        done.value += 1
    return done.value >= count


def _apply(k: Builder, name: str, left: Value, right: Value, fail_if: Callable[[Value], None]) -> Index:
    """One operation on sizes, with Python's rounding. A comparison is a guard."""
    if name in ("add", "subtract", "multiply"):
        result, overflows = k.checked_arithmetic(name, left, right)
        fail_if(overflows)
        return result
    if name in ("floor_divide", "remainder"):
        fail_if(right.equals(0) | (right.equals(-1) & left.equals(-(2**63))))
        rest = left % right
        is_rounded_up = (~rest.equals(0) & ((rest ^ right) < 0)).astype(INT64)
        return left // right - is_rounded_up if name == "floor_divide" else rest + is_rounded_up * right
    if name in ("minimum", "maximum"):
        return k.minimum(left, right) if name == "minimum" else k.maximum(left, right)
    guards = {"equal": left.equals(right), "unequal": ~left.equals(right), "less": left < right}
    fail_if(~guards.get(name, left >= right))
    return 1


def _fill_plan(state: State, template: View, plan: NativePlan, slots: View) -> None:
    """Copy the template's arguments, add the slots' values to the open words, and write the table of calls."""
    k = state.k
    plan.words.store(PlanWord.SERIAL, value=0)
    state.reserve(plan.memory, plan.size_in_bytes)
    arguments = plan.arguments
    fixed_words, word_count = table_of(template, TemplateWord.ARGUMENTS)
    copy_words(k, fixed_words, arguments, word_count)
    with rows_of(template, TemplateWord.OPEN_WORDS, 2) as (_, row):
        position = row.load(0)
        arguments.store(position, value=arguments.load(position) + slots.load(row.load(1)))
    copy_words(k, slots, plan.variables, template.load(TemplateWord.VARIABLES))
    state.reserve(plan.tables, arguments.load(HeadWord.TABLE_BYTES))
    most_tasks = _fill_calls(template, plan)
    plan.words.store(PlanWord.THREADS, value=k.minimum(most_tasks, template.load(TemplateWord.THREADS)))


def _fill_calls(template: View, plan: NativePlan) -> Value:
    """Write the table that the thread pool reads, and give the most tasks that any call has."""
    k = template.k
    calls, _ = table_of(template, TemplateWord.CALLS)
    most_tasks = k.variable(1)
    with rows_of(template, TemplateWord.PARTS, 3) as (_, part), k.when(part.load(0).equals(int(PartKind.SEGMENT))):
        # Each segment numbers its tasks from 0.
        first_task = k.variable(0)
        with k.loop(part.load(1), part.load(2)) as number:
            function, position, flushes = (calls.load(3 * number + word) for word in range(3))
            tasks = plan.arguments.load(position)
            row = plan.calls.moved(number * int(CallWord.WORDS))
            row.store(CallWord.FUNCTION, value=function)
            row.store(CallWord.ARGUMENTS, value=plan.arguments.moved(position + 1).address)
            row.store(CallWord.FIRST_TASK, value=first_task.value)
            row.store(CallWord.TASKS, value=tasks)
            row.store(CallWord.FLUSH, value=flushes)
            first_task.value += tasks
            most_tasks.value = k.maximum(most_tasks.value, tasks)
    return most_tasks.value
