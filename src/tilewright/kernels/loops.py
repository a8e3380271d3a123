"""Loop shapes that several kernels share."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tilewright.jit import Builder, Index, Value, View

StripLoop = AbstractContextManager[tuple[Value, Value | None]]


def whole_and_ragged(k: Builder, size: Value, width: int) -> tuple[StripLoop, StripLoop]:
    """Two loops that cover `size` elements, `width` at a time. Each gives a strip's start and its count.

    The first takes the whole strips, whose count is None, so they need no masks. The second takes the ragged last one.
    """
    whole = size - size % width

    @contextmanager
    def whole_strips() -> Iterator[tuple[Value, Value | None]]:
        with k.loop(0, whole, width) as start:
            yield start, None

    @contextmanager
    def ragged_strip() -> Iterator[tuple[Value, Value | None]]:
        with k.when(whole < size):
            yield whole, size - whole

    return whole_strips(), ragged_strip()


def copy_row(k: Builder, source: View, out: View, length: Index) -> None:
    """out[:length] = source[:length]."""
    for strip_loop in whole_and_ragged(k, k.index(length), k.target.lanes(source.dtype)):
        with strip_loop as (start, count):
            out.store(start, value=source.vector(start, count=count), count=count)


def with_row_length(view: View, length: int) -> View:
    """A view of dense rows with their length as a constant, which makes its addresses cheap."""
    return view.restrided((*view.shape[:-1], length), (*view.strides[:-2], length, 1))


def lanes_left(count: Value | None, skipped: Index) -> Value | None:
    return None if count is None else count - skipped


def share(k: Builder, number: Value, each: Value, total: Index) -> tuple[Value, Value]:
    """The start and stop of piece `number`, when `total` units are cut into pieces of `each`."""
    start = number * each
    return start, k.minimum(start + each, total)


def pieces(total: Index, each: Index) -> Value:
    """How many pieces of `each` units cover `total`."""
    count = (total + each - 1) // each
    assert isinstance(count, Value)
    return count


def product(sizes: Sequence[Index]) -> Index:
    result: Index = 1
    for size in sizes:
        result = result * size
    return result


def dot(index: Sequence[Index], strides: Sequence[Index]) -> Index:
    result: Index = 0
    for position, stride in zip(index, strides):
        result = result + position * stride
    return result


def flat_index(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of `index` in `shape`."""
    return dot(index, [product(shape[axis + 1 :]) for axis in range(len(shape))])


@contextmanager
def nest(k: Builder, shape: Sequence[Index]) -> Iterator[list[Value]]:
    """One loop for each axis of `shape`."""
    with ExitStack() as loops:
        yield [loops.enter_context(k.loop(size)) for size in shape]


@contextmanager
def runs(k: Builder, start: Value, stop: Value, shape: Sequence[Index]) -> Iterator[tuple[list[Value], Value, Value]]:
    """Split the row-major positions from `start` to `stop` of `shape` into runs along its last axis.

    It gives each run's first index, its first position and its length, so only a run's start needs divisions.
    """
    position = k.variable(start)
    with k.repeat() as leave_if:
        first = position.value
        leave_if(first >= stop)
        index = k.unravel(first, shape)
        length = k.minimum(stop - first, shape[-1] - index[-1])
        yield index, first, length
        position.value = first + length


@contextmanager
def walk(k: Builder, start: Value, stop: Value, shape: Sequence[Index]) -> Iterator[tuple[list[Value], Value]]:
    """Visit the row-major positions from `start` to `stop` of `shape`, giving each one's index and position."""
    with runs(k, start, stop, shape or (1,)) as (index, first, length), k.loop(length) as step:
        yield [*index[:-1], index[-1] + step][: len(shape)], first + step
