"""The instruction `RUN`: it chooses a unit's template, places its outputs, and runs its parts."""

from tilewright.jit import INT32, INT64, Status, Value, View
from tilewright.runtime.array import ARENA, FIRST_PORT, GENERATOR, TABLES, WORDS
from tilewright.runtime.walker.memory import State, Tensor, copy_words
from tilewright.runtime.walker.planning import NativePlan, choose_template, rows_of, table_of
from tilewright.runtime.walker.pool_words import LINE, CallWord, JobWord, PoolWord
from tilewright.runtime.walker.words import (
    BufferWord,
    HeadWord,
    Mode,
    PartKind,
    Phase,
    PlanWord,
    RegisterWord,
    Request,
    ScheduleWord,
    StateWord,
    TemplateWord,
)

# A CPU that follows a long stride prefetches far past the end of a thread's scratch, and takes the next thread's lines
# from its core. On Zen 5, this gap made Winograd on 64 channels of int8 a fifth faster on two threads.
_MOST_SCRATCH_GAP = 512 << 10


class UnitRun:
    """One run of a unit. `inputs` and `outputs` count its operands, which start at `first_operand` in that order."""

    def __init__(self, state: State, unit: Value, first_operand: Value, inputs: Value, outputs: Value) -> None:
        k = self._k = state.k
        schedule = state.table(StateWord.SCHEDULE)
        self._state = state
        self._templates = k.memory(schedule.load(ScheduleWord.TEMPLATES)).moved(unit)
        self._operands = k.memory(schedule.load(ScheduleWord.OPERANDS)).moved(2 * first_operand)
        self._inputs = inputs
        self._ports = inputs + outputs
        self._is_traced = state[StateWord.PC] >= state[StateWord.TRACE_FROM]

    def run(self) -> None:
        """Run the unit. If a transform's check fails, it is repeated with a template that sums directly."""
        k = self._k
        state = self._state
        with k.repeat() as leave_if:
            with k.when(state[StateWord.PHASE].equals(int(Phase.CHOOSING))):
                self._prepare()
            template = state.table(StateWord.TEMPLATE)
            plan = NativePlan(state, template)
            status = self._run_parts(template, plan)
            state[StateWord.PHASE] = Phase.CHOOSING
            with k.when(status.equals(int(Status.OK))):
                plan.words.store(PlanWord.SERIAL, value=template.load(TemplateWord.SERIAL))
                state[StateWord.IS_REPEATED] = 0
            leave_if(status.equals(int(Status.OK)))
            sums_directly = (template.load(TemplateWord.MODE) & int(Mode.DIRECT_SUMS)) > 0
            with k.when(sums_directly | ~status.equals(int(Status.NEEDS_DIRECT_SUMS))):
                state.request(Request.KERNEL_FAILED, status)
            state[StateWord.IS_REPEATED] = 1

    def _operand(self, number: Value) -> Tensor:
        return self._state.register(self._operands.load(2 * number))

    def _prepare(self) -> None:
        """Choose the template, make its plan, and get all the memory that the run needs."""
        k = self._k
        state = self._state
        mode = state[StateWord.MODE] & k.select(self._is_traced, -1, ~int(Mode.REPORTS))
        mode |= state[StateWord.IS_REPEATED] * int(Mode.DIRECT_SUMS)
        template = choose_template(state, k.memory(self._templates.atomic_load(0)), mode, self._operand)
        plan = NativePlan(state, template)
        self._reserve(template, plan)
        results = k.variable(0)
        with k.when((mode & int(Mode.GIVEN_OUTPUTS)).equals(0)):
            results.value = self._place_outputs(template, plan)
        state[StateWord.TEMPLATE] = template.address
        state[StateWord.PLAN] = plan.words.address
        state[StateWord.PART] = 0
        state[StateWord.PHASE] = Phase.RUNNING
        with k.when(results.value > 0):
            state.request(Request.RESULTS)

    def _reserve(self, template: View, plan: NativePlan) -> None:
        """Get the threads, the arena and its scratch, and the times of a traced run."""
        k = self._k
        state = self._state
        threads = plan.words.load(PlanWord.THREADS)
        workers = state.table(StateWord.POOL).atomic_load(PoolWord.WORKERS)
        with k.when((workers < threads - 1) & state[StateWord.START_TEAM].equals(0)):
            state.request(Request.WORKERS, threads)
        arena_bytes = plan.arguments.load(HeadWord.ARENA_BYTES)
        scratch_bytes = (threads - 1) * self._scratch_stride(plan) + plan.arguments.load(HeadWord.SCRATCH_BYTES)
        arena = k.memory(state.reserve(state.buffer(StateWord.ARENA), arena_bytes + scratch_bytes))
        with k.when(template.load(TemplateWord.IS_CHECKED) > 0), k.loop(arena_bytes // 8) as word:
            arena.store(word, value=-1)
        with k.when(self._is_traced):
            _, calls = table_of(template, TemplateWord.CALLS)
            times = k.memory(state.reserve(state.buffer(StateWord.TIMES), 8 * calls + 8))
            with k.loop(calls) as call:
                times.store(call, value=0)

    def _place_outputs(self, template: View, plan: NativePlan) -> Value:
        """Describe each output, and give it a block unless it is a model's result. Returns the count of results."""
        k = self._k
        state = self._state
        results = k.variable(0)
        with rows_of(template, TemplateWord.OUTPUTS, 3) as (number, row):
            type_word, rank, position = (row.load(word) for word in range(3))
            output = self._operand(self._inputs + number)
            state.clear(output)
            output.words.store(RegisterWord.TYPE, value=type_word)
            output.words.store(RegisterWord.RANK, value=rank)
            # Among the arguments, a tensor is its base, its offset, its shape, and its strides in elements.
            sizes = plan.arguments.moved(position + 2)
            copy_words(k, sizes, output.shape, rank)
            with k.loop(rank) as axis:
                output.strides.store(axis, value=sizes.load(rank + axis) * output.item_bytes)
            is_result = self._operands.load(2 * (self._inputs + number) + 1)
            results.value += is_result
            with k.when(is_result.equals(0)):
                state.place_in(output, state.free_block(output.elements() * output.item_bytes))
        return results.value

    def _run_parts(self, template: View, plan: NativePlan) -> Value:
        """Go on from the part `PART`, and give the `Status` of the first segment that fails."""
        k = self._k
        state = self._state
        context = state.table(StateWord.CONTEXT)
        context.store(ARENA, value=state.buffer(StateWord.ARENA).load(BufferWord.ADDRESS))
        context.store(WORDS, value=plan.arguments.address)
        context.store(TABLES, value=plan.tables.load(BufferWord.ADDRESS))
        context.store(GENERATOR, value=state.words.moved(int(StateWord.GENERATOR)).address)
        with k.loop(self._ports) as port:
            context.store(FIRST_PORT + port, value=self._operand(port).address)
        # The context's first word is where a kernel reports its status.
        context.store(0, value=int(Status.OK))

        parts, count = table_of(template, TemplateWord.PARTS)
        with k.repeat() as leave_if:
            number = state[StateWord.PART]
            leave_if(number >= count)
            kind, start, stop = (parts.load(3 * number + word) for word in range(3))
            with k.when(kind.equals(int(PartKind.SEGMENT))):
                self._run_segment(plan, start, stop)
                leave_if(context.load(0) > int(Status.OK))
            state[StateWord.PART] = number + 1
            with k.when(kind.equals(int(PartKind.HOST)) | (kind.equals(int(PartKind.FILL)) & ~plan.has_finished)):
                state.request(Request.HOST_PART, number)
        return context.load(0)

    def _run_segment(self, plan: NativePlan, start: Value, stop: Value) -> None:
        """Run the plan's kernel calls from `start` to `stop` as one job, on the pool or on an OpenMP team."""
        k = self._k
        state = self._state
        job = state.table(StateWord.JOB)
        threads = plan.words.load(PlanWord.THREADS)
        with k.when(~state[StateWord.PHASE].equals(int(Phase.PAUSED_IN_JOB))):
            self._start_job(job, plan, start, stop)
        is_on_team = (state[StateWord.START_TEAM] > 0) & (threads > 1)
        with k.when(is_on_team):
            arguments: list[Value | str] = [state[StateWord.JOIN_JOB], job.address, threads.astype(INT32), "i32 0"]
            k.call_void(state[StateWord.START_TEAM], arguments)
        with k.when(~is_on_team):
            k.call_void(state.table(StateWord.POOL).load(PoolWord.RUN_JOB), [job.address])
        state[StateWord.PHASE] = Phase.RUNNING
        with k.when(state.table(StateWord.CONTEXT).load(0).equals(int(Status.PAUSED))):
            state[StateWord.PHASE] = Phase.PAUSED_IN_JOB
            state.request(Request.PAUSE)

    def _scratch_stride(self, plan: NativePlan) -> Value:
        """The distance between two threads' scratches. A larger scratch has longer strides, and needs a wider gap."""
        size = plan.arguments.load(HeadWord.SCRATCH_BYTES)
        return size + self._k.minimum(2 * size, _MOST_SCRATCH_GAP)

    def _start_job(self, job: View, plan: NativePlan, start: Value, stop: Value) -> None:
        k = self._k
        state = self._state
        threads = plan.words.load(PlanWord.THREADS)
        arena = state.buffer(StateWord.ARENA).load(BufferWord.ADDRESS)
        times = state.buffer(StateWord.TIMES).load(BufferWord.ADDRESS) + 8 * start
        for word, value in (
            (JobWord.TABLE, plan.calls.moved(start * int(CallWord.WORDS)).address),
            (JobWord.CALLS, stop - start),
            (JobWord.THREADS, threads),
            (JobWord.CONTEXT, state[StateWord.CONTEXT]),
            (JobWord.SCRATCH, arena + plan.arguments.load(HeadWord.ARENA_BYTES)),
            (JobWord.SCRATCH_BYTES, self._scratch_stride(plan)),
            (JobWord.TIMES, times * self._is_traced.astype(INT64)),
            (JobWord.POOL, state[StateWord.POOL]),
        ):
            job.store(word, value=value)
        job.store(JobWord.DONE, value=0)
        with k.loop(threads) as place:
            job.store(place * LINE + int(JobWord.CURSORS), value=0)
