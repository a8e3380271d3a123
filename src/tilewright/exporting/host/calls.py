"""What every part of the host needs: its arguments, early exits with a status, and memory from the C library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.exporting.words import ArgumentWord, LibraryWord, Result
from tilewright.jit import INT32, INT64, Builder, Index, Value, Variable, View
from tilewright.runtime.memory import HUGE_PAGE
from tilewright.runtime.walker.pool_words import MAX_THREADS

# A job needs this alignment, which is also enough for any vector and cache line.
_ALIGNMENT = MAX_THREADS
_MOST_BYTES = 1 << 60
_MADV_HUGEPAGE = 14

FailIf = Callable[[Value, Index], None]
"""Leaves an `attempt` with this status, if the condition holds."""


def c_arguments(k: Builder, count: int) -> list[Value]:
    return [k.arguments.load(ArgumentWord.FIRST_ARGUMENT + number) for number in range(count)]


def c_library(k: Builder) -> View:
    """The `LibraryWord`s of the object that the C function is in."""
    return k.memory(k.arguments.load(ArgumentWord.LIBRARY))


def c_return(k: Builder, value: Value) -> None:
    k.arguments.store(ArgumentWord.LIBRARY, value=value)


def part_of(library: View, word: LibraryWord) -> View:
    return library.k.memory(library.address + library.load(word))


def table(record: View, word: int) -> View:
    """The words at the address that a word of a record holds."""
    return record.k.memory(record.load(word))


def call_c(k: Builder, function: str, *arguments: Index) -> Value:
    """Call a function that gives a pointer or a size. On all six systems, an argument of any integer type is a word."""
    return k.call(function, [k.index(argument) for argument in arguments], INT64)


def call_c_int(k: Builder, function: str, *arguments: Index) -> Value:
    """Call a function that gives an `int`."""
    return call_c(k, function, *arguments).astype(INT32).astype(INT64)


def c_string(k: Builder, text: str, encoding: str = "ascii") -> Value:
    """The address of a text on the stack."""
    data = f"{text}\0".encode(encoding)
    words = k.local(INT64, len(data) // 8 + 1)
    for start in range(0, len(data), 8):
        words.store(start // 8, value=int.from_bytes(data[start : start + 8], "little"))
    return words.address


@contextmanager
def attempt(k: Builder, status: Variable) -> Iterator[FailIf]:
    """A block that ends at its first failure. `status` is then that failure's, and else `OK`."""
    with k.repeat() as leave_if:

        def fail_if(condition: Value, failure: Index) -> None:
            status.value = failure if isinstance(failure, Value) else int(failure)
            leave_if(condition)

        yield fail_if
        fail_if(k.index(0).equals(0), Result.OK)


def pass_on(fail_if: FailIf, status: Value) -> None:
    fail_if(status > int(Result.OK), status)


def allocate(k: Builder, size: Index, *, is_lasting: bool = False) -> Value:
    """Aligned memory, or 0. As in Python, much memory that `is_lasting` lies on huge pages where there are any."""
    size = k.index(size)
    may_be_huge = is_lasting and "linux" in k.target.instructions.triple
    is_huge = size >= HUGE_PAGE // 2
    alignment = k.select(is_huge, HUGE_PAGE, _ALIGNMENT) if may_be_huge else k.index(_ALIGNMENT)
    address = k.variable(0)
    with k.when(size.within(_MOST_BYTES)):
        raw = call_c(k, "malloc", (size + 2 * alignment - 1 & -alignment) + 8)
        with k.when(~raw.equals(0)):
            address.value = raw + 7 + alignment & -alignment
            k.memory(address.value).store(-1, value=raw)
            if may_be_huge:
                with k.when(is_huge):
                    call_c(k, "madvise", address.value, size + HUGE_PAGE // 2 & -HUGE_PAGE, _MADV_HUGEPAGE)
    return address.value


def allocate_words(k: Builder, count: Index, fail_if: FailIf) -> View:
    """So many words of zeros."""
    address = allocate(k, 8 * count)
    fail_if(address.equals(0), Result.OUT_OF_MEMORY)
    call_c(k, "memset", address, 0, 8 * count)
    return k.memory(address)


def release(k: Builder, address: Value) -> None:
    """Free what `allocate` gave, which may be 0."""
    with k.when(~address.equals(0)):
        call_c(k, "free", k.memory(address).load(-1))
