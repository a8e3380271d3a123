"""The C functions `run` and `free`."""

from collections.abc import Callable, Mapping

from tilewright.exporting.host.calls import (
    FailIf,
    allocate,
    attempt,
    c_arguments,
    c_library,
    c_return,
    part_of,
    pass_on,
    release,
    table,
)
from tilewright.exporting.host.systems import system_of
from tilewright.exporting.host.workspaces import free_workspace, give_back, grow_buffer, new_workspace, take_workspace
from tilewright.exporting.words import (
    PACKINGS,
    TENSOR_RANK,
    InputWord,
    LibraryWord,
    ModelWord,
    PackingWord,
    Result,
    RootWord,
    TensorWord,
    WorkspaceWord,
)
from tilewright.jit import INT32, INT64, Builder, Index, Status, Value, View
from tilewright.runtime.walker.memory import Tensor, copy_words
from tilewright.runtime.walker.planning import rows_of
from tilewright.runtime.walker.words import (
    INSTRUCTION_WORDS,
    ITEM_BYTES_SHIFT,
    NEVER_TRACED,
    Mode,
    Phase,
    RegisterWord,
    Request,
    ScheduleWord,
    StateWord,
    TemplateWord,
)

_TYPE_NUMBER = (1 << ITEM_BYTES_SHIFT) - 1


def run_model(k: Builder) -> None:
    model, inputs, outputs = map(k.memory, c_arguments(k, 3))
    library = c_library(k)
    status = k.variable(0)
    with attempt(k, status) as fail_if:
        fail_if(outputs.address.equals(0), Result.BAD_ARGUMENT)
        with k.loop(library.load(LibraryWord.OUTPUTS) * int(TensorWord.WORDS)) as word:
            outputs.store(word, value=0)
        lacks_inputs = inputs.address.equals(0) & (library.load(LibraryWord.INPUTS) > 0)
        fail_if(model.address.equals(0) | lacks_inputs, Result.BAD_ARGUMENT)
        signature = _matching_signature(library, inputs, fail_if)
        schedule = table(table(model, ModelWord.ROOT), RootWord.SCHEDULE)
        workspace = take_workspace(model, schedule.load(ScheduleWord.REGISTERS), fail_if)
        with attempt(k, status) as stop_if:
            _put_inputs(workspace, signature, inputs, library.load(LibraryWord.INPUTS), stop_if)
            answers = {
                Request.RESULTS: lambda: _place_results(workspace, stop_if),
                Request.HOST_PART: lambda: _pack_weights(model, workspace, stop_if),
            }
            _walk(library, workspace, schedule, 0, answers, stop_if)
            _hand_over(model, workspace, outputs, stop_if)
        _drop_results(model, workspace)
        give_back(workspace)
        with k.when(status.value > int(Result.OK)):
            _free_tensors(outputs, library.load(LibraryWord.OUTPUTS))
        pass_on(fail_if, status.value)
    c_return(k, status.value)


def free_outputs(k: Builder) -> None:
    (outputs,) = c_arguments(k, 1)
    with k.when(~outputs.equals(0)):
        _free_tensors(k.memory(outputs), c_library(k).load(LibraryWord.OUTPUTS))


def _free_tensors(tensors: View, count: Value) -> None:
    with tensors.k.loop(count) as number:
        tensor = tensors.moved(number * int(TensorWord.WORDS))
        release(tensors.k, tensor.load(TensorWord.DATA))
        tensor.store(TensorWord.DATA, value=0)


def _halves(tensor: View) -> View:
    """A `tw_tensor`'s type and rank."""
    return tensor.moved(int(TensorWord.TYPE_AND_RANK)).as_line(INT32)


def _register(workspace: View, number: Index) -> Tensor:
    return Tensor(table(workspace, StateWord.REGISTERS).moved(number * int(RegisterWord.WORDS)))


def _matching_signature(library: View, inputs: View, fail_if: FailIf) -> View:
    """The first signature that the inputs have. Without one, the status is that of the nearest."""
    k = library.k
    count = library.load(LibraryWord.INPUTS)
    tried = k.variable(0)
    nearest = k.variable(0)
    status = k.variable(0)
    with k.repeat() as leave_if:
        fail_if(tried.value >= library.load(LibraryWord.SIGNATURE_COUNT), nearest.value)
        signature = part_of(library, LibraryWord.SIGNATURES).moved(tried.value * count * int(InputWord.WORDS))
        with attempt(k, status) as differs_if, k.loop(count) as number:
            allowed = signature.moved(number * int(InputWord.WORDS))
            tensor = inputs.moved(number * int(TensorWord.WORDS))
            given_type, rank = (_halves(tensor).load(half).astype(INT64) for half in range(2))
            differs_if(~given_type.equals(allowed.load(InputWord.TYPE) & _TYPE_NUMBER), Result.WRONG_TYPE)
            differs_if(~rank.equals(allowed.load(InputWord.RANK)), Result.WRONG_RANK)
            with k.loop(rank) as axis:
                size = tensor.load(axis + int(TensorWord.SHAPE))
                low, high = (allowed.load(axis + int(word)) for word in (InputWord.LOW, InputWord.HIGH))
                differs_if((size < low) | (size > high), Result.WRONG_SIZE)
        leave_if(status.value.equals(int(Result.OK)))
        nearest.value = k.maximum(nearest.value, status.value)
        tried.value += 1
    return signature


def _put_inputs(workspace: View, signature: View, inputs: View, count: Value, fail_if: FailIf) -> None:
    k = workspace.k
    with k.loop(count) as number:
        allowed = signature.moved(number * int(InputWord.WORDS))
        given = inputs.moved(number * int(TensorWord.WORDS))
        register = _register(workspace, number)
        register.words.store(RegisterWord.TYPE, value=allowed.load(InputWord.TYPE))
        register.words.store(RegisterWord.RANK, value=allowed.load(InputWord.RANK))
        register.words.store(RegisterWord.ADDRESS, value=given.load(TensorWord.DATA))
        register.words.store(RegisterWord.BLOCK, value=0)
        copy_words(k, given.moved(int(TensorWord.SHAPE)), register.shape, register.rank)
        has_elements = register.make_row_major() > 0
        is_unusable = register.address.equals(0) | ((register.address & register.item_bytes - 1) > 0)
        fail_if(has_elements & is_unusable, Result.BAD_ARGUMENT)


def _walk(
    library: View,
    workspace: View,
    schedule: View,
    mode: int,
    answers: Mapping[Request, Callable[[], None]],
    fail_if: FailIf,
) -> None:
    """Run a schedule to its end. The workers have all started, and nothing here can lower or run NumPy."""
    k = library.k
    workspace.store(StateWord.SCHEDULE, value=schedule.address)
    workspace.store(StateWord.PHASE, value=int(Phase.START))
    workspace.store(StateWord.MODE, value=int(mode))
    workspace.store(StateWord.TRACE_FROM, value=NEVER_TRACED)
    with k.repeat() as leave_if:
        k.call_void(part_of(library, LibraryWord.WALK).address, [workspace.address])
        request = workspace.load(StateWord.REQUEST)
        leave_if(request.equals(int(Request.DONE)))
        fail_if(request.equals(int(Request.TEMPLATE)) | request.equals(int(Request.HOST_STEP)), Result.NO_PLAN)
        has_failed = request.equals(int(Request.KERNEL_FAILED))
        fail_if(has_failed & workspace.load(StateWord.WANTED).equals(int(Status.BAD_INDEX)), Result.BAD_INDEX)
        fail_if(has_failed | request.equals(int(Request.BAD_OPERAND)), Result.BAD_VALUE)
        for kind, answer in {Request.MEMORY: lambda: grow_buffer(workspace, fail_if), **answers}.items():
            with k.when(request.equals(int(kind))):
                answer()


def _place_results(workspace: View, fail_if: FailIf) -> None:
    """Answer `Request.RESULTS`. A unit that is repeated asks again."""
    k = workspace.k
    schedule = table(workspace, StateWord.SCHEDULE)
    instruction = table(schedule, ScheduleWord.INSTRUCTIONS).moved(workspace.load(StateWord.PC) * INSTRUCTION_WORDS)
    first_operand, inputs, outputs = (instruction.load(word) for word in range(2, 5))
    owned = table(workspace, WorkspaceWord.OWNED)
    with k.loop(first_operand + inputs, first_operand + inputs + outputs) as operand:
        number, is_result = (table(schedule, ScheduleWord.OPERANDS).load(2 * operand + word) for word in range(2))
        with k.when(is_result > 0):
            register = _register(workspace, number)
            release(k, owned.load(number))
            owned.store(number, value=allocate(k, register.elements() * register.item_bytes))
            fail_if(owned.load(number).equals(0), Result.OUT_OF_MEMORY)
            register.words.store(RegisterWord.ADDRESS, value=owned.load(number))


def _pack_weights(model: View, workspace: View, fail_if: FailIf) -> None:
    """Answer `Request.HOST_PART`, by which each new plan asks for its template's packed weights."""
    k = model.k
    template = table(workspace, StateWord.TEMPLATE)
    status = k.variable(0)
    system_of(k).wait(model.load(ModelWord.LOCK))
    spare = k.variable(0)
    with attempt(k, status) as stop_if, rows_of(template, PACKINGS, 1) as (_, row):
        packing = table(row, 0)
        with k.when(packing.load(PackingWord.IS_DONE).equals(0)):
            with k.when(spare.value.equals(0)):
                spare.value = new_workspace(model, k.index(1), stop_if).address
            packer = k.memory(spare.value)
            _register(packer, 0).words.store(RegisterWord.ADDRESS, value=packing.load(PackingWord.DESTINATION))
            schedule = table(packing, PackingWord.SCHEDULE)
            _walk(table(model, ModelWord.LIBRARY), packer, schedule, Mode.DIRECT_SUMS, {}, stop_if)
            packing.store(PackingWord.IS_DONE, value=1)
    system_of(k).post(model.load(ModelWord.LOCK))
    with k.when(~spare.value.equals(0)):
        free_workspace(k.memory(spare.value))
    # Packing stops at weights that cannot be rounded. The unit then starts again, by direct sums.
    is_optimistic = (template.load(TemplateWord.MODE) & int(Mode.DIRECT_SUMS)).equals(0)
    with k.when(status.value.equals(int(Result.BAD_VALUE)) & is_optimistic):
        workspace.store(StateWord.IS_REPEATED, value=1)
        workspace.store(StateWord.PHASE, value=int(Phase.CHOOSING))
        status.value = int(Result.OK)
    pass_on(fail_if, status.value)


def _hand_over(model: View, workspace: View, outputs: View, fail_if: FailIf) -> None:
    """Give the caller each result. One that has no row-major memory of its own is copied."""
    k = model.k
    owned = table(workspace, WorkspaceWord.OWNED)
    results = table(table(model, ModelWord.ROOT), RootWord.RESULTS)
    with k.loop(table(model, ModelWord.LIBRARY).load(LibraryWord.OUTPUTS)) as place:
        number = results.load(place)
        register = _register(workspace, number)
        output = outputs.moved(place * int(TensorWord.WORDS))
        fail_if(register.rank > TENSOR_RANK, Result.BAD_VALUE)
        is_own = ~owned.load(number).equals(0) & owned.load(number).equals(register.address) & register.is_row_major()
        with k.when(is_own):
            output.store(TensorWord.DATA, value=register.address)
            owned.store(number, value=0)
        with k.when(~is_own):
            output.store(TensorWord.DATA, value=allocate(k, register.elements() * register.item_bytes))
            fail_if(output.load(TensorWord.DATA).equals(0), Result.OUT_OF_MEMORY)
            register.copy_to(output.load(TensorWord.DATA))
        _halves(output).store(0, value=(register.type_word & _TYPE_NUMBER).astype(INT32))
        _halves(output).store(1, value=register.rank.astype(INT32))
        copy_words(k, register.shape, output.moved(int(TensorWord.SHAPE)), register.rank)


def _drop_results(model: View, workspace: View) -> None:
    """Free the results that the caller has not got."""
    k = model.k
    owned = table(workspace, WorkspaceWord.OWNED)
    results = table(table(model, ModelWord.ROOT), RootWord.RESULTS)
    with k.loop(table(model, ModelWord.LIBRARY).load(LibraryWord.OUTPUTS)) as place:
        release(k, owned.load(results.load(place)))
        owned.store(results.load(place), value=0)
