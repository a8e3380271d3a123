"""What an exported library's host reads: statuses, and records of int64 words, which an enum here names."""

from enum import IntEnum

from tilewright.runtime.walker.words import StateWord, TemplateWord

TENSOR_RANK = 8
"""The most axes that a `tw_tensor` has."""
WEIGHTS_MAGIC = b"\x89TWW\r\n\x1a\n"
"""A weights file is this, then the checksum of its content as one word, and then that content."""


class Result(IntEnum):
    """The statuses of the C functions. Programs hold these numbers, so they never change."""

    OK = 0
    BAD_ARGUMENT = 1
    OUT_OF_MEMORY = 2
    NO_THREAD = 3
    UNSUPPORTED_CPU = 4
    MISSING_WEIGHTS = 5
    FOREIGN_WEIGHTS = 6
    DAMAGED_WEIGHTS = 7
    WRONG_TYPE = 8
    WRONG_RANK = 9
    WRONG_SIZE = 10
    NO_PLAN = 11
    BAD_INDEX = 12
    BAD_VALUE = 13


class TensorWord(IntEnum):
    """A `tw_tensor`. Its type and its rank are the two halves of one word."""

    DATA, TYPE_AND_RANK, SHAPE = range(3)
    WORDS = SHAPE + TENSOR_RANK


class ArgumentWord(IntEnum):
    """What a C function hands to its kernel. The kernel leaves its result in the place of `LIBRARY`."""

    LIBRARY, FIRST_ARGUMENT = range(2)
    WORDS = FIRST_ARGUMENT + 3


class LibraryWord(IntEnum):
    """The start of the object's one section. The words from `SIGNATURES` on are offsets from there."""

    INPUTS, OUTPUTS, SIGNATURE_COUNT, VARIANT_COUNT, WEIGHTS_BYTES, CHECKSUM = range(6)
    SIGNATURES, VARIANTS, MESSAGES = range(6, 9)
    """A signature is a row of `InputWord`s for each input. Messages are offsets, by status and then for any other."""
    RUN_JOB, SERVE, WALK, YIELD, CLOCK, ACQUIRE, RELEASE, WORDS = range(9, 17)


class InputWord(IntEnum):
    """What an input may be. `TYPE` is as in a register, and each axis has its least and its most size."""

    TYPE, RANK, LOW = range(3)
    HIGH = LOW + TENSOR_RANK
    WORDS = HIGH + TENSOR_RANK


class VariantWord(IntEnum):
    """The records for CPUs with these `FEATURES` and up to so many `THREADS`. The first variant that fits is taken.

    They are the first `RECORD_WORDS` of the `STREAM`, and end with a `RootWord` record.
    """

    FEATURES, THREADS, STREAM, RECORD_WORDS, PACKED_BYTES, WORDS = range(6)


class Base(IntEnum):
    """What `open` adds to a word of the records: one of four addresses, or the number of threads."""

    NONE, RECORDS, LIBRARY, WEIGHTS, PACKED, THREADS = range(6)


BASE_BITS = 3
"""In a stream, a word is a LEB128 number: its `Base` in so many bits, and above them its zigzag-coded value."""


class RootWord(IntEnum):
    """`RESULTS` lists the register of each output."""

    SCHEDULE, RESULTS, WORDS = range(3)


PACKINGS = TemplateWord.WORDS
"""A further table of a template: the address of each `PackingWord` record that must have run before it does."""


class PackingWord(IntEnum):
    """A schedule that writes packed weights to its one input, which lies at `DESTINATION`."""

    IS_DONE, DESTINATION, SCHEDULE, WORDS = range(4)


class ModelWord(IntEnum):
    """An open model. `WORKSPACES` starts a list that only grows, and `LOCK` is held while weights are packed."""

    LIBRARY, ROOT, RECORDS, WEIGHTS, PACKED, POOL, LOCK, WORKSPACES, WORDS = range(9)


class WorkspaceWord(IntEnum):
    """The words after a walker's state. `OWNED` has, for each register, the memory of a result that it was given."""

    NEXT, IS_TAKEN, OWNED, WORDS = range(StateWord.WORDS, StateWord.WORDS + 4)
