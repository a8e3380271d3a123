"""Tables of numbers in text files: they are parsed block by block, and a fault is traced to its line."""

import contextlib
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse.checks import INT32, INT32_MAX, INT64, INT64_MAX
from tilewright.sparse.files import plain_text

_BLOCK_CHARACTERS = 1 << 20
_BLOCK_ROWS = 1 << 18
# Header lines are read one by one, which is slow.
_MOST_HEADER_LINES = 100_000
_COMMENT = re.compile(r"[%#].*")
_NOTE = re.compile(r"\s*[%#]\s*tilewright:((?:\s+\w+=\S*)+)\s*")
_TYPE_NAMES = re.compile(r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64|128)|complex(64|128|256)")


class _Entries(NamedTuple):
    indices: list[np.ndarray]
    """The indices on each axis, counted from 0."""
    values: np.ndarray


class Text:
    """A file's lines. Its header is taken line by line, and all the rest as one table."""

    def __init__(self, file: Any) -> None:
        # Comments may be in any encoding, and a stray byte among the numbers is refused when they are parsed.
        self._stream = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
        self.number = 0
        """The number of the line that was read last."""
        self.notes: dict[str, str] = {}
        """What `write_note` wrote in the header."""

    def close(self) -> None:
        self._stream.close()

    def error(self, message: str, number: int | None = None) -> InvalidArgumentError:
        return InvalidArgumentError(f"line {number or max(1, self.number)}: {message}")

    def header_lines(self) -> Iterator[str]:
        """The next lines, in lower case."""
        while line := self._stream.readline(_BLOCK_CHARACTERS).lower():
            self.number += 1
            self._check_length(line, self.number)
            if self.number > _MOST_HEADER_LINES:
                raise self.error(f"the header is longer than {_MOST_HEADER_LINES:,} lines.")
            if note := _NOTE.fullmatch(line):
                self.notes |= dict(word.split("=", 1) for word in note[1].split())
                self.noted_type(INT64)
            yield line

    def noted_type(self, default: np.dtype) -> np.dtype:
        name = self.notes.get("dtype")
        if name is not None and not (_TYPE_NAMES.fullmatch(name) and (hasattr(np, name) or name == "bfloat16")):
            raise self.error(f"dtype={name[:20]} is not a type of number on this machine.")
        return default if name is None else named_dtype(name)

    def sizes(self, words: Sequence[str], meaning: str, count: int | None = None) -> tuple[int, ...]:
        """Whole numbers from the header."""
        whole = all(re.fullmatch(r"\+?[0-9]{1,19}", word) and int(word) <= INT64_MAX for word in words)
        if not whole or count not in (None, len(words)):
            raise self.error(f"{_quoted(' '.join(words))} must be {meaning}, as whole numbers below 2**63.")
        return tuple(int(word) for word in words)

    def table(
        self, sizes: Sequence[int], dtype: np.dtype, value_columns: int, count: int | None, first_line: str = ""
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read the remaining lines. Each has indices, counted from 1, and a value of 0, 1 or 2 columns.

        Return the indices, counted from 0, and the values. `count` is how many lines the header claims, but memory
        is taken only for the lines that are really there.
        """
        blocks: list[_Entries] = []
        total = 0
        for block in self._blocks(first_line):
            room = None if count is None else count - total
            entries = self._plain_entries(block, sizes, dtype, value_columns, room)
            blocks.append(entries or self._any_entries(block, sizes, dtype, value_columns, room))
            total += len(blocks[-1].values)
        if count is not None and total < count:
            raise self.error(f"the file ends after {total} entries, but its header says {count}.")
        rows = [index for block in blocks for index in block.indices]
        is_narrow = max(sizes, default=0) <= INT32_MAX or all(index.max(initial=0) <= INT32_MAX for index in rows)
        indices = np.empty((len(sizes), total), INT32 if is_narrow else INT64)
        for axis, out in enumerate(indices if blocks else ()):
            np.concatenate([block.indices[axis] for block in blocks], out=out)
        return indices, np.concatenate([np.empty(0, dtype), *(block.values for block in blocks)])

    def _blocks(self, first_line: str) -> Iterator[str]:
        """Pieces of whole lines, each with its line feed. Whoever parses a piece adds its lines to `number`."""
        self.number -= bool(first_line)
        while block := first_line + self._stream.read(_BLOCK_CHARACTERS):
            first_line = ""
            rest = self._stream.readline(_BLOCK_CHARACTERS)
            if len(rest) >= _BLOCK_CHARACTERS:
                self._check_length(rest, self.number + block.count("\n") + 1)
            # DOS tools end a file with Ctrl-Z.
            block = (block + rest).rstrip("\x1a")
            yield block if block.endswith("\n") else block + "\n"

    def _plain_entries(
        self, block: str, sizes: Sequence[int], dtype: np.dtype, value_columns: int, room: int | None
    ) -> _Entries | None:
        """The entries of a block that is plainly spelt and has no fault, or else None."""
        if (parsed := plain_text.parse(block, sizes, _parsed_type(dtype), value_columns)) is None:
            return None
        indices, columns = parsed
        values = _as_values(columns, dtype)
        if (room is not None and len(values) > room) or _changed_values(columns, values).size:
            return None
        self.number += len(values)
        return _Entries(indices, values)

    def _any_entries(
        self, block: str, sizes: Sequence[int], dtype: np.dtype, value_columns: int, room: int | None
    ) -> _Entries:
        lines = _COMMENT.sub("", block.removesuffix("\n")).split("\n")
        first_number = self.number + 1
        self.number += len(lines)
        row = np.dtype([("index", INT64, (len(sizes),)), ("value", _parsed_type(dtype), (value_columns,))])
        rows = self._parse(lines, first_number, row)
        values = _as_values(rows["value"], dtype)
        if fault := _first_fault(rows, values, sizes, room):
            numbers = (number for number, line in enumerate(lines, first_number) if line.strip())
            raise self.error(fault[1], next(itertools.islice(numbers, fault[0], None)))
        return _Entries(list(rows["index"].T - 1), values)

    def _check_length(self, line: str, number: int) -> None:
        if len(line) >= _BLOCK_CHARACTERS:
            raise self.error(f"the line is longer than {_BLOCK_CHARACTERS} characters.", number)

    def _parse(self, lines: list[str], first_number: int, row: np.dtype) -> np.ndarray:
        with contextlib.suppress(ValueError):
            return _load(lines, row)
        if len(lines) == 1:
            raise self.error(_diagnosis(lines[0].split(), row), first_number)
        half = len(lines) // 2
        parts = self._parse(lines[:half], first_number, row), self._parse(lines[half:], first_number + half, row)
        return np.concatenate(parts)


def words_of(line: str) -> list[str]:
    return _COMMENT.sub("", line).split()


def write_note(file: BinaryIO, marker: str, dtype: np.dtype, **notes: object) -> None:
    """Write a comment with what the format itself has no place for."""
    if not _TYPE_NAMES.fullmatch(dtype.name):
        raise UnsupportedError(f"A text file cannot hold {dtype}. Use x.with_values(x.values.astype('float32')).")
    words = " ".join(f"{name}={value}" for name, value in {"dtype": dtype.name, **notes}.items())
    file.write(f"{marker} tilewright: {words}\n".encode())


def write_table(file: BinaryIO, indices: np.ndarray, values: np.ndarray) -> None:
    # The shortest digits of the float64 form are exact for any reader, which those of a float32 are not.
    wide_type = np.result_type(values.dtype, np.complex128) if values.dtype.kind == "c" else _parsed_type(values.dtype)
    for start in range(0, len(values), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        with np.errstate(invalid="ignore"):
            entries = indices[:, block], values[block].astype(wide_type, copy=False)
        file.write(plain_text.spelt(*entries) or _spelt(*entries))


def _spelt(indices: np.ndarray, values: np.ndarray) -> bytes:
    parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
    columns = (indices.astype(INT64) + 1).tolist() + [part.tolist() for part in parts]
    line = " ".join(["%s"] * len(columns)) + "\n"
    return "".join([line % numbers for numbers in zip(*columns)]).encode()


def _load(lines: list[str], row: np.dtype) -> np.ndarray:
    """Parse numbers as other programs spell them. A line that does not fit the type `row` raises ValueError."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        with contextlib.suppress(ValueError):
            return np.loadtxt(lines, row, comments=None, ndmin=1)
        # Fortran writes exponents with a D, and numpy.savetxt and MATLAB write even indices as 1.0e+00.
        lines = [line.lower().replace("d", "e") for line in lines]
        whole: Any = {column: _whole_number for column, dtype in enumerate(_column_types(row)) if dtype.kind != "f"}
        return np.loadtxt(lines, row, comments=None, ndmin=1, converters=whole)


def _whole_number(word: str) -> int:
    """Parse an integer such as "1.0e+00" exactly. Going through a float would round a large one."""
    with contextlib.suppress(InvalidOperation):
        number = Decimal(word)
        if "_" not in word and -(2**64) < number < 2**64 and number == int(number):
            return int(number)
    raise ValueError(word)


def _column_types(row: np.dtype) -> list[np.dtype]:
    return [row[name].base for name in row.names for _ in range(row[name].shape[0])] if row.names else [row]


def _parsed_type(dtype: np.dtype) -> np.dtype:
    if dtype.kind in "biu":
        return np.dtype(np.uint64) if dtype == np.uint64 else INT64
    return np.dtype(np.longdouble if dtype in (np.longdouble, np.clongdouble) else np.float64)


def _as_values(columns: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if columns.shape[1] == 1 and columns.dtype == dtype:
        return np.ascontiguousarray(columns[:, 0])
    values = np.ones(len(columns), dtype)
    with np.errstate(all="ignore"):
        if columns.shape[1] == 2:
            values.real, values.imag = columns.T
        elif columns.shape[1] == 1:
            values[:] = columns[:, 0]
    return values


def _changed_values(columns: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The positions of the integers that the type of `values` does not hold."""
    return np.flatnonzero(values != columns[:, 0] if values.dtype.kind in "biu" and columns.size else [])


def _first_fault(
    rows: np.ndarray, values: np.ndarray, sizes: Sequence[int], room: int | None
) -> tuple[int, str] | None:
    faults = []
    if room is not None and len(rows) > room:
        faults.append((room, "there are more entries than the header says."))
    index = rows["index"]
    for row, axis in np.argwhere((index < 1) | (index > np.array(sizes, INT64)))[:1]:
        rule = "indices count from 1" if index[row, axis] < 1 else f"the size of that axis is {sizes[axis]}"
        faults.append((row, f"column {axis + 1} has the index {index[row, axis]}, but {rule}."))
    for row in _changed_values(rows["value"], values)[:1]:
        faults.append((row, f"the value {rows['value'][row, 0]} does not fit {values.dtype}."))
    return min(faults, default=None)


def _diagnosis(words: list[str], row: np.dtype) -> str:
    types = _column_types(row)
    if len(words) != len(types):
        return f"{_quoted(' '.join(words))} has {len(words)} columns between spaces or tabs, but needs {len(types)}."
    for word, dtype in zip(words, types):
        try:
            _load([word], dtype)
        except ValueError:
            wanted = "a number such as -1.5e3" if dtype.kind == "f" else f"a whole number that fits {dtype}"
            return f"{_quoted(word)} is not {wanted}."
    return f"{_quoted(' '.join(words))} is not a line of numbers."


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}...")
