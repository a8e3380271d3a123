"""The core of the kernel language: arguments, control flow and calls, written out as LLVM IR.

Every kernel has the native signature `void kernel(arguments, context, task, scratch)`. `arguments` is an array of
int64 words in the order that the kernel declared them. `context[0]` is the run's status, and the words after it are
the base addresses that tensors are relative to, so one table of arguments serves every run.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from tilewright.jit.effort import Effort
from tilewright.jit.function import KERNEL_PARAMETERS, Function, listed
from tilewright.jit.signature import Parameter, Status
from tilewright.jit.target import Target
from tilewright.jit.value import (
    BOOL,
    INT32,
    INT64,
    UINT8,
    Index,
    Operand,
    Value,
    Variable,
    llvm_lane_numbers,
    llvm_literal,
    llvm_suffix,
    llvm_type,
)
from tilewright.jit.view import View

_Options = ParamSpec("_Options")
_Record = TypeVar("_Record")


class Builder:
    """Records what a kernel function does. By convention it is called `k`."""

    def __init__(self, target: Target) -> None:
        self.target = target.for_kernels
        self.task = Value(self, "%task", INT64)
        self.parameters: list[Parameter] = []
        self.features: set[str] = set()
        """LLVM's names for the features beyond the target's level that the kernel uses."""
        self.subroutines: list[str] = []
        """The text of each subroutine's LLVM module."""
        self.effort = Effort.FULL
        """How hard LLVM works on the kernel's own code. Each subroutine has an effort of its own."""
        self._subroutine_numbers = itertools.count()
        self._function = Function()
        self._types = dict(KERNEL_PARAMETERS)
        """The type of each value by its name. Those that are not listed are pointers."""
        self._variable_types: dict[str, str] = {}
        self._words = 0
        self._prefix = ""
        self.arguments = View(self, "%arguments", INT64, (0,), (1,))
        self._context = View(self, "%context", INT64, (0,), (1,))

    # Arguments. Declare them before the first loop or branch.

    def size(self, name: str) -> Value:
        """An int64 argument."""
        self.parameters.append(Parameter(self._prefix + name))
        return self._word()

    def sizes(self, name: str, length: int) -> tuple[Value, ...]:
        self.parameters.append(Parameter(self._prefix + name, length))
        return tuple(self._word() for _ in range(length))

    def tensor(self, name: str, dtype: np.dtype, rank: int, *, contiguous: bool = True) -> View:
        """A tensor argument. `contiguous` promises that its last axis has stride 1."""
        self.parameters.append(Parameter(self._prefix + name, rank, dtype, contiguous))
        return self._view(self._context.load(self._word()), dtype, rank, contiguous)

    def scratch(self, name: str, dtype: np.dtype, rank: int) -> View:
        """A tensor in the running thread's own memory, which holds nothing when a task starts."""
        self.parameters.append(Parameter(self._prefix + name, rank, dtype, True))
        self._word()
        view = self._view(self.emit("ptrtoint ptr %scratch to i64", INT64), dtype, rank, True)
        if view.bounds is not None:
            low, high = view.bounds
            self.call_void("llvm.memset.p0.i64", [f"ptr {view.pointer}", "i8 255", high - low, "i1 0"])
        return view

    def record(
        self,
        name: str,
        declare: Callable[Concatenate["Builder", _Options], _Record],
        *options: _Options.args,
        **named_options: _Options.kwargs,
    ) -> _Record:
        """An argument with several fields, which `declare(k, *options)` declares. The caller gives them as a dict."""
        outer = self._prefix
        self._prefix = f"{self._prefix}{name}."
        record = declare(self, *options, **named_options)
        self._prefix = outer
        return record

    def local(self, dtype: np.dtype, *shape: int) -> View:
        """A small tensor of fixed shape on the stack."""
        strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
        size = shape[0] * strides[0] * dtype.itemsize
        view = View(self, self._stack_slot(f"[{size} x i8], align 64"), dtype, shape, tuple(strides))
        if not self.target.checked:
            return view
        return View(self, view.pointer, dtype, shape, view.strides, (view.address, view.address + size))

    def memory(self, address: Value) -> View:
        """The int64 words at a raw address, never checked. It is for the thread pool."""
        return View(self, self.name(f"inttoptr {address} to ptr"), INT64, (0,), (1,))

    def _word(self) -> Value:
        self._words += 1
        return self.arguments.load(self._words - 1)

    def _view(self, base: Value, dtype: np.dtype, rank: int, contiguous: bool) -> View:
        start = base + self._word()
        bounds = (start + self._word(), start + self._word()) if self.target.checked else None
        shape = tuple(self._word() for _ in range(rank))
        strides: list[Index] = [self._word() for _ in range(rank)]
        if contiguous and rank:
            strides[-1] = 1
        return View(self, self.memory(start).pointer, dtype, shape, tuple(strides), bounds)

    # Values

    def constant(self, number: float, dtype: np.dtype, lanes: int = 1) -> Value:
        return Value(self, llvm_literal(number, dtype, lanes), dtype, lanes)

    def zeros(self, dtype: np.dtype) -> Value:
        """A whole vector of zeros."""
        return self.constant(0, dtype, self.target.lanes(dtype))

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, INT64)

    def variable(self, initial: Index) -> Variable:
        return Variable(self.index(initial))

    def lane_numbers(self, lanes: int) -> Value:
        """The int32 vector 0, 1, 2, ..."""
        return Value(self, llvm_lane_numbers(*range(lanes)), INT32, lanes)

    def opaque(self, number: int) -> Value:
        """An int64 constant that LLVM cannot see through."""
        return self.emit(f'call i64 asm "", "=r,0"(i64 {number}) nounwind memory(none)', INT64)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the lanes below `count`."""
        # With mask registers, one comparison of bytes serves as many lanes as four of int32.
        is_wide = self.target.cheap_masks and self.target.lanes(INT32) < lanes <= self.target.lanes(UINT8)
        dtype = UINT8 if is_wide else INT32
        return self.lane_numbers(lanes).astype(dtype) < self.maximum(self.minimum(count, lanes), 0).astype(dtype)

    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        values = [value for value in (chosen, otherwise) if isinstance(value, Value)] or [self.task]
        model = self.constant(0, values[0].dtype, max(value.lanes for value in (condition, *values)))
        text = f"select {condition}, {model.like(chosen)}, {model.like(otherwise)}"
        return self.emit(text, model.dtype, model.lanes)

    def all(self, mask: Value) -> Value:
        """Whether every lane of a mask holds."""
        return self.call(f"llvm.vector.reduce.and.v{mask.lanes}i1", [mask], mask.dtype)

    def any(self, mask: Value) -> Value:
        """Whether some lane of a mask holds."""
        return self.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", [mask], mask.dtype)

    def mask_bits(self, mask: Value) -> Value:
        """An unsigned integer with one bit for each of a mask's 8 or more lanes."""
        return self.emit(f"bitcast {mask} to i{mask.lanes}", np.dtype(f"u{mask.lanes // 8}"))

    def trailing_zeros(self, bits: Value) -> Value:
        """The position of the lowest bit that is set in an int64, or 64."""
        return self.call("llvm.cttz.i64", [bits, "i1 false"], INT64)

    def sum_of_lanes(self, vector: Value) -> Value:
        """The sum of a vector's lanes. Halves are added, and then their halves, so the rounding never varies."""
        while vector.lanes > 2:
            half = vector.lanes // 2
            vector = vector.shuffle(list(range(half))) + vector.shuffle(list(range(half, 2 * half)))
        return vector.lane(0) + vector.lane(1)

    def largest_lane(self, vector: Value) -> Value:
        """The largest of a vector of floats. NaN is passed over, unless every lane holds it."""
        return self.call(f"llvm.vector.reduce.fmax.{llvm_suffix(vector.dtype, vector.lanes)}", [vector], vector.dtype)

    def minimum(self, value: Index, limit: Operand) -> Value:
        """The smaller operand. NaN in `value` is passed on."""
        value = self.index(value)
        return self.select(value > limit, limit, value)

    def maximum(self, value: Index, limit: Operand) -> Value:
        """The larger operand. NaN in `value` is passed on."""
        value = self.index(value)
        return self.select(value < limit, limit, value)

    def fma(self, left: Value, right: Operand, addend: Operand) -> Value:
        """left * right + addend. Nothing else is ever fused, so a kernel's rounding is what its source says."""
        if left.dtype.kind != "f":
            return left * right + addend
        left = left.splat(max(value.lanes for value in (left, right, addend) if isinstance(value, Value)))
        return self.intrinsic("fmuladd", left, left.like(right), left.like(addend))

    def checked_arithmetic(self, name: str, left: Value, right: Value) -> tuple[Value, Value]:
        """The operation "add", "subtract" or "multiply" on two int64: the result and whether it has overflowed."""
        function = f"llvm.s{name[:3]}.with.overflow.i64"
        pair = self.name(self._call(function, [left, right], "{i64, i1}"))
        result = self.emit(f"extractvalue {{i64, i1}} {pair}, 0", INT64)
        return result, self.emit(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)

    def intrinsic(self, name: str, *values: Value) -> Value:
        """One of LLVM's functions whose operands and result share a type, such as `sqrt` or `fabs`."""
        first = values[0]
        return self.call(f"llvm.{name}.{llvm_suffix(first.dtype, first.lanes)}", values, first.dtype, first.lanes)

    def unravel(self, flat: Value, shape: Sequence[Index]) -> list[Value]:
        """The row-major index whose position in `shape` is `flat`."""
        index = []
        for size in reversed(shape[1:]):
            index.append(flat % size)
            flat = flat // size
        return [flat, *reversed(index)] if shape else []

    # Control flow

    @contextmanager
    def loop(
        self, start: Index, stop: Index | None = None, step: Index = 1, *, is_hot: bool = False
    ) -> Iterator[Value]:
        """Like `for i in range(...)`, with a positive step. `is_hot` is as for `repeat`."""
        if stop is None:
            stop = start
            start = 0
        counter = self.variable(start)
        with self.repeat(is_hot=is_hot) as leave_if:
            position = counter.value
            leave_if(position >= stop)
            yield position
            counter.value = self.emit(f"add nsw {position}, {self.index(step).ref}", INT64)

    @contextmanager
    def repeat(self, *, is_hot: bool = False) -> Iterator[Callable[[Value], None]]:
        """Like `while True`. It gives a function that leaves the loop if its argument holds.

        The code of a loop that `is_hot` starts on a cache line, so that its speed does not depend on what precedes it.
        Its values also get registers first. Without that, LLVM favours the most deeply nested loop, and may spill sums.
        """
        head = self._function.new_label()
        done = self._function.new_label()
        self._function.lines += [f"br label %{head}", f"{head}:"]
        with self._function.block():
            yield lambda condition: self._jump_if(condition, done, is_rare=is_hot)
        hint = ""
        if is_hot:
            node = f"!{len(self._function.metadata)}"
            self._function.metadata.append(f'{node} = distinct !{{{node}, !{{!"llvm.loop.align", i32 64}}}}')
            hint = f", !llvm.loop {node}"
        self._function.lines += [f"br label %{head}{hint}", f"{done}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        done = self._function.new_label()
        self._jump_if(~condition, done)
        with self._function.block():
            yield
        self._function.lines += [f"br label %{done}", f"{done}:"]

    @contextmanager
    def subroutine(self, effort: Effort = Effort.FULL) -> Iterator[None]:
        """Compile the code inside as a function of its own, and only once for all the kernels that trace the same code.

        It may use any value and change any variable from outside. What it makes itself cannot be used afterwards.
        """
        caller = self._function
        callee = Function(f"%s{next(self._subroutine_numbers)}.", (*caller.outer_prefixes, caller.prefix))
        self._function = callee
        yield
        self._function = caller
        parameters = {name: self._types.get(name, "ptr") for name in ("%context", *callee.outer_names())}
        variables = {name: self._variable_types[name] for name in parameters if name in self._variable_types}
        name, module = callee.as_subroutine(parameters, variables, self._attributes(effort))
        if module not in self.subroutines:
            self.subroutines.append(module)
        caller.declarations[name] = f"declare hidden i1 @{name}({', '.join(parameters.values())})"
        # A subroutine that fails has set the status already.
        self.fail_if(self.emit(f"call i1 @{name}({listed(parameters)})", BOOL), Status.OK)

    def fail_if(self, condition: Value, status: Status = Status.STRAY_ACCESS) -> None:
        """End the task, and stop the run with `status`."""
        self._jump_if(condition, status.name)

    def _jump_if(self, condition: Value, label: str, is_rare: bool = False) -> None:
        hint = ', !prof !{!"branch_weights", i32 1, i32 100000}' if is_rare else ""
        onward = self._function.new_label()
        self._function.lines += [f"br {condition}, label %{label}, label %{onward}{hint}", f"{onward}:"]

    # Instructions

    def line(self, text: str) -> None:
        self._function.lines.append(text)

    def name(self, instruction: str) -> str:
        return self._function.add(instruction)

    def emit(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
        value = Value(self, self._function.add(instruction), dtype, lanes)
        self._types[value.ref] = value.type
        return value

    def variable_slot(self, type_name: str) -> str:
        slot = self._stack_slot(type_name)
        self._variable_types[slot] = type_name
        return slot

    def _stack_slot(self, type_name: str) -> str:
        slot = self._function.new_name()
        self._function.slots.append(f"{slot} = alloca {type_name}")
        return slot

    def call(self, function: str | Value, arguments: Sequence[Value | str], dtype: np.dtype, lanes: int = 1) -> Value:
        """Call an intrinsic or a function of the C library by name, or any function by address."""
        return self.emit(self._call(function, arguments, llvm_type(dtype, lanes)), dtype, lanes)

    def call_void(self, function: str | Value, arguments: Sequence[Value | str]) -> None:
        self.line(self._call(function, arguments, "void"))

    def _call(self, function: str | Value, arguments: Sequence[Value | str], result: str) -> str:
        if isinstance(function, Value):
            callee = self.memory(function).pointer
        else:
            callee = f"@{function}"
            if function not in self._function.declarations:
                types = [value.type if isinstance(value, Value) else value.split()[0] for value in arguments]
                self._function.declarations[function] = f"declare {result} {callee}({', '.join(types)})"
        return f"call {result} {callee}({', '.join(map(str, arguments))})"

    def module(self) -> str:
        """The finished kernel as the text of an LLVM module. It calls those of `subroutines`."""
        return self._function.as_kernel(self._attributes(self.effort))

    def _attributes(self, effort: Effort) -> str:
        # A large frame touches its pages in order, so that it cannot jump over the stack's guard page. On Windows,
        # LLVM calls __chkstk for that, and would take "inline-asm" as the name of another function to call.
        probe = "" if "windows" in self.target.instructions.triple else ' "probe-stack"="inline-asm"'
        features = ",".join(f"+{name}" for name in sorted(self.features))
        features = features and f' "target-features"="{features}"'
        # Unless the stack is realigned, LLVM spills vectors across cache lines, and now and then across pages.
        # No builtins: LLVM must not turn a loop into a call to memcpy.
        return f'nounwind{probe}{features} "stackrealign" "no-builtins" {effort.value}'
