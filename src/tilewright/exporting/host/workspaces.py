"""The memory that one run changes, as in `runtime/workspace.py`. Each concurrent caller takes its own."""

from tilewright.exporting.host.calls import FailIf, allocate, allocate_words, release, table
from tilewright.exporting.host.systems import system_of
from tilewright.exporting.words import ModelWord, Result, WorkspaceWord
from tilewright.jit import Value, View
from tilewright.runtime.array import FIRST_PORT
from tilewright.runtime.walker.pool_words import LINE, MAX_THREADS, JobWord
from tilewright.runtime.walker.words import PLANS_KEPT, BufferWord, PlanWord, RegisterWord, StateWord

# The job comes first after the state, and its address must be a multiple of MAX_THREADS.
_STATE_WORDS = -(-WorkspaceWord.WORDS // MAX_THREADS) * MAX_THREADS


def new_workspace(model: View, registers: Value, fail_if: FailIf) -> View:
    """One allocation, with the state at its start."""
    k = model.k
    sizes = {
        StateWord.JOB: k.index(JobWord.CURSORS + MAX_THREADS * LINE),
        StateWord.PLANS: k.index(PLANS_KEPT * PlanWord.WORDS),
        StateWord.REGISTERS: registers * int(RegisterWord.WORDS),
        StateWord.CONTEXT: registers + FIRST_PORT,
        StateWord.BLOCKS: (registers + 1) * int(BufferWord.WORDS),
        WorkspaceWord.OWNED: registers,
    }
    workspace = allocate_words(k, sum(sizes.values(), _STATE_WORDS), fail_if)
    part = workspace.moved(_STATE_WORDS)
    for word, size in sizes.items():
        workspace.store(word, value=part.address)
        part = part.moved(size)
    workspace.store(StateWord.POOL, value=model.load(ModelWord.POOL))
    system_of(k).fill_at_random(workspace.moved(int(StateWord.GENERATOR)).address)
    return workspace


def free_workspace(workspace: View) -> None:
    k = workspace.k
    for word in (StateWord.ARENA, StateWord.SLOTS, StateWord.TIMES):
        release(k, workspace.load(word + BufferWord.ADDRESS))
    with k.loop(PLANS_KEPT) as number:
        plan = table(workspace, StateWord.PLANS).moved(number * int(PlanWord.WORDS))
        release(k, plan.load(PlanWord.MEMORY + BufferWord.ADDRESS))
        release(k, plan.load(PlanWord.TABLES + BufferWord.ADDRESS))
    with k.loop(workspace.load(StateWord.BLOCK_COUNT)) as number:
        block = table(workspace, StateWord.BLOCKS).moved(number * int(BufferWord.WORDS))
        release(k, block.load(BufferWord.ADDRESS))
    release(k, workspace.address)


def take_workspace(model: View, registers: Value, fail_if: FailIf) -> View:
    """The first of the model's workspaces that no other thread has taken, or else a new one."""
    k = model.k
    address = k.variable(model.atomic_load(ModelWord.WORKSPACES))
    with k.repeat() as leave_if:
        leave_if(address.value.equals(0))
        leave_if(k.memory(address.value).compare_exchange(WorkspaceWord.IS_TAKEN, expected=0, value=1))
        address.value = k.memory(address.value).load(WorkspaceWord.NEXT)
    with k.when(address.value.equals(0)):
        workspace = new_workspace(model, registers, fail_if)
        workspace.store(WorkspaceWord.IS_TAKEN, value=1)
        address.value = workspace.address
        with k.repeat() as leave_if:
            first = model.atomic_load(ModelWord.WORKSPACES)
            workspace.store(WorkspaceWord.NEXT, value=first)
            leave_if(model.compare_exchange(ModelWord.WORKSPACES, expected=first, value=workspace.address))
    return k.memory(address.value)


def give_back(workspace: View) -> None:
    workspace.atomic("xchg", WorkspaceWord.IS_TAKEN, value=0)


def grow_buffer(workspace: View, fail_if: FailIf) -> None:
    """Answer `Request.MEMORY`. The old memory goes first, so that the two never exist together."""
    k = workspace.k
    buffer = table(workspace, StateWord.WANTED_BUFFER)
    size = workspace.load(StateWord.WANTED)
    release(k, buffer.load(BufferWord.ADDRESS))
    address = allocate(k, size, is_lasting=True)
    buffer.store(BufferWord.ADDRESS, value=address)
    buffer.store(BufferWord.BYTES, value=k.select(address.equals(0), 0, size))
    fail_if(address.equals(0), Result.OUT_OF_MEMORY)
