"""The C functions `open`, `close` and `error`."""

from tilewright.exporting.host.calls import (
    FailIf,
    allocate,
    allocate_words,
    attempt,
    c_arguments,
    c_library,
    c_return,
    call_c,
    part_of,
    pass_on,
    release,
    table,
)
from tilewright.exporting.host.features import cpu_features
from tilewright.exporting.host.systems import system_of
from tilewright.exporting.host.workers import start_pool, stop_pool
from tilewright.exporting.host.workspaces import free_workspace
from tilewright.exporting.words import (
    BASE_BITS,
    WEIGHTS_MAGIC,
    Base,
    LibraryWord,
    ModelWord,
    Result,
    RootWord,
    VariantWord,
    WorkspaceWord,
)
from tilewright.jit import INT64, Builder, Value, View
from tilewright.runtime.walker.memory import bytes_at
from tilewright.runtime.walker.pool_words import MAX_THREADS

# Odd constants with well mixed bits, from SplitMix64, as signed words.
_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_MULTIPLIER = 0xBF58476D1CE4E5B9 - (1 << 64)
_LOW_HALF = 0xFFFFFFFF


def open_model(k: Builder) -> None:
    path, asked_threads, place = c_arguments(k, 3)
    library = c_library(k)
    status = k.variable(0)
    unfinished = k.variable(0)
    with attempt(k, status) as fail_if:
        fail_if(place.equals(0), Result.BAD_ARGUMENT)
        k.memory(place).store(0, value=0)
        fail_if(path.equals(0) | (asked_threads < 0), Result.BAD_ARGUMENT)
        threads = _thread_count(k, asked_threads)
        variant = _choose_variant(library, threads, fail_if)
        model = allocate_words(k, int(ModelWord.WORDS), fail_if)
        unfinished.value = model.address
        model.store(ModelWord.LIBRARY, value=library.address)
        for word, size in (
            (ModelWord.WEIGHTS, library.load(LibraryWord.WEIGHTS_BYTES)),
            (ModelWord.PACKED, variant.load(VariantWord.PACKED_BYTES)),
            (ModelWord.RECORDS, 8 * variant.load(VariantWord.RECORD_WORDS)),
        ):
            model.store(word, value=allocate(k, size, is_lasting=True))
            fail_if(model.load(word).equals(0), Result.OUT_OF_MEMORY)
        _read_weights(model, path, fail_if)
        _decode_records(model, variant, threads)
        model.store(ModelWord.LOCK, value=system_of(k).new_semaphore())
        fail_if(model.load(ModelWord.LOCK).equals(0), Result.OUT_OF_MEMORY)
        system_of(k).post(model.load(ModelWord.LOCK))
        start_pool(model, threads, fail_if)
        k.memory(place).store(0, value=model.address)
        unfinished.value = 0
    _free_model(k.memory(unfinished.value))
    c_return(k, status.value)


def close_model(k: Builder) -> None:
    (model,) = c_arguments(k, 1)
    _free_model(k.memory(model))


def describe_status(k: Builder) -> None:
    (status,) = c_arguments(k, 1)
    library = c_library(k)
    number = k.select(status.within(len(Result)), status, len(Result))
    c_return(k, library.address + part_of(library, LibraryWord.MESSAGES).load(number))


def checksum_words(k: Builder) -> None:
    """For the exporter: `arguments` holds an address and a number of words, and then gets their checksum."""
    k.arguments.store(0, value=_checksum(table(k.arguments, 0), k.arguments.load(1)))


def _checksum(words: View, count: Value) -> Value:
    """The sum of a one-to-one mix of each word with its position. It finds damage, and does not withstand forgery."""
    k = words.k
    total = k.variable(count)
    with k.loop(count) as position:
        word = words.load(position) + position * _STEP
        product = (word ^ word >> 32 & _LOW_HALF) * _MULTIPLIER
        total.value += product ^ product >> 32 & _LOW_HALF
    return total.value


def _thread_count(k: Builder, asked: Value) -> Value:
    threads = k.variable(asked)
    with k.when(asked.equals(0)):
        threads.value = k.maximum(system_of(k).usable_cores(), 1)
    return k.minimum(threads.value, MAX_THREADS)


def _choose_variant(library: View, threads: Value, fail_if: FailIf) -> View:
    k = library.k
    lacking = ~cpu_features(k)
    number = k.variable(0)
    with k.repeat() as leave_if:
        fail_if(number.value >= library.load(LibraryWord.VARIANT_COUNT), Result.UNSUPPORTED_CPU)
        variant = part_of(library, LibraryWord.VARIANTS).moved(number.value * int(VariantWord.WORDS))
        can_run = (variant.load(VariantWord.FEATURES) & lacking).equals(0)
        leave_if(can_run & (threads <= variant.load(VariantWord.THREADS)))
        number.value += 1
    return variant


def _read_weights(model: View, path: Value, fail_if: FailIf) -> None:
    """The file is copied and not mapped, so nothing that happens to it later can change a result."""
    k = model.k
    library = table(model, ModelWord.LIBRARY)
    weights = table(model, ModelWord.WEIGHTS)
    size = library.load(LibraryWord.WEIGHTS_BYTES)
    checksum = library.load(LibraryWord.CHECKSUM)
    file = system_of(k).open_file(path)
    fail_if(file.equals(0), Result.MISSING_WEIGHTS)
    status = k.variable(0)
    with attempt(k, status) as refuse_if:
        header = k.local(INT64, 2)
        refuse_if(call_c(k, "fread", header.address, 8, 2, file) < 2, Result.DAMAGED_WEIGHTS)
        is_own = header.load(0).equals(int.from_bytes(WEIGHTS_MAGIC, "little")) & header.load(1).equals(checksum)
        refuse_if(~is_own, Result.FOREIGN_WEIGHTS)
        refuse_if(call_c(k, "fread", weights.address, 1, size, file) < size, Result.DAMAGED_WEIGHTS)
        refuse_if(call_c(k, "fread", header.address, 1, 1, file) > 0, Result.DAMAGED_WEIGHTS)
        refuse_if(~_checksum(weights, size // 8).equals(checksum), Result.DAMAGED_WEIGHTS)
    call_c(k, "fclose", file)
    pass_on(fail_if, status.value)


def _decode_records(model: View, variant: View, threads: Value) -> None:
    """Turn a variant's stream into the records that the walker reads, with this process's addresses."""
    k = model.k
    bases = k.local(INT64, len(Base))
    bases.store(Base.NONE, value=0)
    bases.store(Base.THREADS, value=threads)
    for base in (Base.RECORDS, Base.LIBRARY, Base.WEIGHTS, Base.PACKED):
        bases.store(base, value=model.load(ModelWord[base.name]))
    position = k.variable(model.load(ModelWord.LIBRARY) + variant.load(VariantWord.STREAM))

    def next_byte() -> Value:
        position.value += 1
        return bytes_at(k, position.value).load(-1).astype(INT64)

    records = table(model, ModelWord.RECORDS)
    count = variant.load(VariantWord.RECORD_WORDS)
    with k.loop(count) as number:
        first = next_byte()
        byte = k.variable(first)
        zigzag = k.variable((first & 0x7F) >> BASE_BITS)
        shift = k.variable(7 - BASE_BITS)
        with k.repeat() as leave_if:
            leave_if(byte.value < 0x80)
            byte.value = next_byte()
            zigzag.value |= (byte.value & 0x7F) << shift.value
            shift.value += 7
        value = (zigzag.value >> 1 & (1 << 63) - 1) ^ -(zigzag.value & 1)
        records.store(number, value=value + bases.load(first & (1 << BASE_BITS) - 1))
    model.store(ModelWord.ROOT, value=records.moved(count - int(RootWord.WORDS)).address)


def _free_model(model: View) -> None:
    """Free a model, however far `open` came with it. Its address may be 0."""
    k = model.k
    with k.when(~model.address.equals(0)):
        stop_pool(model)
        with k.repeat() as leave_if:
            workspace = table(model, ModelWord.WORKSPACES)
            leave_if(workspace.address.equals(0))
            model.store(ModelWord.WORKSPACES, value=workspace.load(WorkspaceWord.NEXT))
            free_workspace(workspace)
        with k.when(~model.load(ModelWord.LOCK).equals(0)):
            system_of(k).free_semaphore(model.load(ModelWord.LOCK))
        for word in (ModelWord.RECORDS, ModelWord.WEIGHTS, ModelWord.PACKED):
            release(k, model.load(word))
        release(k, model.address)
