"""The records that the walker shares with its host. Each is an array of int64 words, which an enum here names."""

from enum import IntEnum

from tilewright.support.arrays import MAX_RANK


class Opcode(IntEnum):
    """The instructions of a schedule. Their operands follow in this order, and a target is an instruction's number."""

    RUN = 0
    """(unit, first operand, inputs, outputs): run a template of the unit."""
    HOST = 1
    """(host step): have the host run an op."""
    MOVE = 2
    """(register, source): share the source's tensor."""
    CONSTANT = 3
    """(register, number of a constant)"""
    CLEAR = 4
    """(register): its tensor is not read again."""
    JUMP = 5
    """(target)"""
    JUMP_UNLESS = 6
    """(target, condition): the condition must be one bool."""
    START_LOOP = 7
    """(counter): the counter is a register that holds only a count, which starts at 0."""
    JUMP_AT_COUNT = 8
    """(target, counter, limit): jump if the count has reached the limit, which must be one integer."""
    JUMP_AT_LENGTH = 9
    """(target, counter, tensor): jump if the count has reached the size of the tensor's first axis."""
    JUMP_IF_STARTED = 10
    """(target, counter): jump if the count is above 0."""
    REPEAT = 11
    """(target, counter): add 1 to the count, and jump."""
    COUNT = 12
    """(register, counter, rank): the count as an int64 tensor of one element."""
    RANK = 13
    """(register, source, rank): a tensor of one element, in another rank."""
    ITEM = 14
    """(register, source, counter): the source's item at the count, along its first axis."""
    APPEND = 15
    """(stack, item, counter): make the item the stack's last, at the count. It must be like the earlier ones."""
    MOVE_AXIS = 16
    """(register, source, axis, place, reverses): a view with an axis moved. Negative axes count from the end."""
    SAME_LENGTH = 17
    """(tensor, other): their first axes must have one size."""
    END = 18


INSTRUCTION_WORDS = 6


class Request(IntEnum):
    """Why the walker has returned. After any but `DONE` and the two failures, the host acts and calls it again."""

    DONE = 0
    RESULTS = 1
    """The unit's outputs are described. Give an address to those that are results of the run."""
    MEMORY = 2
    """Make the buffer at `WANTED_BUFFER` hold `WANTED`."""
    TEMPLATE = 3
    """No template of the unit admits its operands."""
    WORKERS = 4
    """Start workers for a run on `WANTED` threads."""
    HOST_STEP = 5
    """Run the host step `WANTED`."""
    HOST_PART = 6
    """Run the template's part `WANTED`."""
    PAUSE = 7
    """A tenth of a second has passed, so signals may be waiting."""
    TRACE = 8
    """The instruction `WANTED` is done."""
    KERNEL_FAILED = 9
    """A kernel of the template's part `PART` stopped with the `Status` in `WANTED`."""
    BAD_OPERAND = 10
    """The instruction `PC` has an operand of the wrong type or shape."""


class BufferWord(IntEnum):
    """Memory that the host owns, and replaces with more on request. Blocks of tensors also count their `USERS`."""

    ADDRESS, BYTES, USERS, WORDS = range(4)


class RegisterWord(IntEnum):
    """A tensor. Its sizes start at `SHAPE`, and its strides, in bytes, follow them.

    `BLOCK` is the address of the buffer that it lies in. It is 0 or less for memory that the host keeps alive.
    """

    TYPE, RANK, ADDRESS, BLOCK, SHAPE = range(5)
    WORDS = SHAPE + 2 * MAX_RANK


ITEM_BYTES_SHIFT = 8
"""A type's word is its number in ONNX, plus its size in bytes shifted by this."""


class ScheduleWord(IntEnum):
    """A schedule's tables. An operand is (register, whether it is a result), and a constant is like a register.

    `TEMPLATES` has an address for each unit, of a count and then so many addresses of templates.
    """

    INSTRUCTIONS, OPERANDS, CONSTANTS, TEMPLATES, INPUTS, REGISTERS, WORDS = range(7)


class Mode(IntEnum):
    """The bits of a mode, which a template must share with the run. The host may use higher ones."""

    DIRECT_SUMS = 1
    REPORTS = 2
    GIVEN_OUTPUTS = 4


class Phase(IntEnum):
    """How far a run has come, so that the walker can go on after a request."""

    START, CHOOSING, RUNNING, PAUSED_IN_JOB = range(4)


class StateWord(IntEnum):
    """A workspace. The host sets the first four for each run."""

    SCHEDULE, PHASE, MODE, TRACE_FROM = range(4)
    """Instructions from `TRACE_FROM` on are timed and reported."""
    REQUEST, WANTED, WANTED_BUFFER = range(4, 7)
    PC, IS_REPEATED, TEMPLATE, PLAN, PART = range(7, 12)
    """The instruction. For `RUN`, whether it is repeated by direct sums, its template, its plan and its next part."""
    REGISTERS, BLOCKS, BLOCK_COUNT, PLANS, CONTEXT, JOB, POOL = range(12, 19)
    START_TEAM, JOIN_JOB = range(19, 21)
    """For a run on an OpenMP team, `GOMP_parallel` and what it runs. Otherwise 0."""
    ARENA = 21
    SLOTS = ARENA + BufferWord.WORDS
    TIMES = SLOTS + BufferWord.WORDS
    GENERATOR = TIMES + BufferWord.WORDS
    """The state of the random ops' generator. The host seeds it once."""
    WORDS = GENERATOR + 1


NEVER_TRACED = 1 << 62
"""The value of `TRACE_FROM` in an ordinary run."""


class TemplateWord(IntEnum):
    """A linked template. Each table takes two words: its address, and then its number of rows."""

    SERIAL, MODE, THREADS, IS_CHECKED, VARIABLES = range(5)
    FACTS, CONSTANTS, SIZE_PROGRAM, ARGUMENTS, OPEN_WORDS, CALLS, PARTS, OUTPUTS, WORDS = range(5, 23, 2)


class HeadWord(IntEnum):
    """The first of a template's argument words."""

    ARENA_BYTES, SCRATCH_BYTES, TABLE_BYTES, WORDS = range(4)


class FactWord(IntEnum):
    """A number about an operand, which must lie from `LOW` to `HIGH`. Unless `SLOT` is -1, it is that variable."""

    KIND, OPERAND, INDEX, OTHER, LOW, HIGH, SLOT, WORDS = range(8)


class FactKind(IntEnum):
    WORD = 0
    """The register's word at the index."""
    STRIDE = 1
    """The stride of the axis at the index, in elements."""
    GAP = 2
    """The same stride in bytes, less what the other axis spans."""
    IS_ROW_MAJOR = 3
    ELEMENT = 4
    """The element at the index, in row-major order, as a signed integer."""


class PartKind(IntEnum):
    """A template's part is (kind, start, stop). A fill is a host part that runs only in a new plan."""

    SEGMENT, HOST, FILL = range(3)


class PlanWord(IntEnum):
    """A template with its sizes filled in. A workspace keeps one for each `SERIAL`, modulo `PLANS_KEPT`.

    The buffer `MEMORY` holds its arguments, then its table of calls, and then its variables.
    """

    SERIAL, THREADS, MEMORY = range(3)
    TABLES = MEMORY + BufferWord.WORDS
    WORDS = TABLES + BufferWord.WORDS


PLANS_KEPT = 512

SIZE_OPERATIONS = (
    *("add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "maximum"),
    *("equal", "unequal", "less", "at_least"),
)
"""A size program names an operation by its place here."""
