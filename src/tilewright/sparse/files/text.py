"""Tables of numbers in text files: NumPy parses them block by block, and a fault is traced to its line."""

import contextlib
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, BinaryIO

import numpy as np

from tilewright.dtypes import named_dtype
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse.checks import INT32, INT32_MAX, INT64, INT64_MAX

_BLOCK_CHARACTERS = 1 << 20
_BLOCK_ROWS = 1 << 16
# Header lines are read one by one, which is slow.
_MOST_HEADER_LINES = 100_000
_COMMENT = re.compile(r"[%#].*")
_NOTE = re.compile(r"\s*[%#]\s*tilewright:((?:\s+\w+=\S*)+)\s*")
_TYPE_NAMES = re.compile(r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64|128)|complex(64|128|256)")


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
        row = np.dtype([("index", INT64, (len(sizes),)), ("value", _parsed_type(dtype), (value_columns,))])
        indices = [np.empty((len(sizes), 0), INT32)]
        values = [np.empty(0, dtype)]
        total = 0
        for first_number, lines in self._blocks(first_line):
            rows = self._parse(lines, first_number, row)
            converted = _as_values(rows["value"], dtype)
            if fault := _first_fault(rows, converted, sizes, None if count is None else count - total):
                numbers = (number for number, line in enumerate(lines, first_number) if line.strip())
                raise self.error(fault[1], next(itertools.islice(numbers, fault[0], None)))
            index = rows["index"].T - 1
            indices.append(index.astype(INT32) if index.max(initial=0) <= INT32_MAX else index)
            values.append(converted)
            total += len(rows)
        if count is not None and total < count:
            raise self.error(f"the file ends after {total} entries, but its header says {count}.")
        return np.concatenate(indices, axis=1), np.concatenate(values)

    def _blocks(self, first_line: str) -> Iterator[tuple[int, list[str]]]:
        """Lists of lines without their comments, each with the number of its first line."""
        self.number -= bool(first_line)
        while block := first_line + self._stream.read(_BLOCK_CHARACTERS):
            first_line = ""
            rest = self._stream.readline(_BLOCK_CHARACTERS)
            # DOS tools end a file with Ctrl-Z.
            lines = _COMMENT.sub("", (block + rest).rstrip("\x1a").removesuffix("\n")).split("\n")
            self.number += len(lines)
            self._check_length(rest, self.number)
            yield self.number - len(lines) + 1, lines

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
    for start in range(0, len(values), _BLOCK_ROWS):
        block = values[start : start + _BLOCK_ROWS]
        parts = (block.real, block.imag) if block.dtype.kind == "c" else (block,)
        columns = (indices[:, start : start + _BLOCK_ROWS].astype(INT64) + 1).tolist()
        # The shortest digits of the float64 form are exact for any reader, which those of a float32 are not.
        with np.errstate(invalid="ignore"):
            columns += [part.astype(_parsed_type(values.dtype)).tolist() for part in parts]
        line = " ".join(["%s"] * len(columns)) + "\n"
        file.write("".join([line % numbers for numbers in zip(*columns)]).encode())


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
    values = np.ones(len(columns), dtype)
    with np.errstate(all="ignore"):
        if columns.shape[1] == 2:
            values.real, values.imag = columns.T
        elif columns.shape[1] == 1:
            values[:] = columns[:, 0]
    return values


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
    if values.dtype.kind in "biu" and rows["value"].size:
        for row in np.flatnonzero(values != rows["value"][:, 0])[:1]:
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
