"""Reads and writes large tables that are plainly spelt, with SciPy's Matrix Market routines where SciPy is installed.

SciPy's parser stops at the first character that it does not know: it reads 1,5 as 1 and 1D+02 as 1. So it is given only
text that has been checked against a grammar. All else is left to NumPy's parser, which is slower and names each fault.
"""

import importlib.util
import io
import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from tilewright.kernels.sparse.grammar import follow_grammar
from tilewright.sparse import native
from tilewright.support import forking
from tilewright.support.internals import scipy_read_coordinates

LEAST_CHARACTERS = 1 << 13
LEAST_ROWS = 1 << 8
"""Below these sizes NumPy takes about 0.1 ms, as a call of SciPy does, and importing SciPy takes 0.2 s."""
_OLDEST_SCIPY = (1, 15)
_FIELDS = {np.dtype(np.float64): "real", np.dtype(np.int64): "integer", np.dtype(np.uint64): "unsigned-integer"}
# A state takes two bytes and is a multiple of 512, and a column has five states.
_MOST_COLUMNS = 24
_EXACT_INTEGERS = 2**53
_BLANKS = b" \t"
_ONE_WORD_A_LINE = bytes.maketrans(_BLANKS, b"\n\n")


def parse(
    block: str, sizes: Sequence[int], parsed_type: np.dtype, value_columns: int
) -> tuple[list[np.ndarray], np.ndarray] | None:
    """The indices of each axis, counted from 0 and in range, and the values as [line, column].

    None leaves the text to NumPy.
    """
    columns = len(sizes) + value_columns
    is_matrix = len(sizes) == 2
    has_parser = parsed_type in _FIELDS and (is_matrix or parsed_type.kind == "f") and columns <= _MOST_COLUMNS
    if len(block) < LEAST_CHARACTERS or not has_parser or not _has_scipy():
        return None
    text = block.encode(errors="replace")
    lines = _count_plain_lines(text, (False,) * len(sizes) + (parsed_type.kind == "f",) * value_columns)
    try:
        if lines and is_matrix:
            return _parse_matrix(text, lines, sizes, _FIELDS[parsed_type], value_columns)
        return _parse_words(text, lines, sizes, columns) if lines else None
    except (OverflowError, TypeError, ValueError):
        return None


def spelt(indices: np.ndarray, values: np.ndarray) -> memoryview | None:
    """The lines of a matrix's entries, in the shortest digits that read back exactly. None leaves them to NumPy."""
    has_printer = len(indices) == 2 and (values.dtype in _FIELDS or values.dtype == np.complex128)
    if len(values) < LEAST_ROWS or not has_printer or not _has_scipy():
        return None
    shape = [int(largest) + 1 for largest in indices.max(axis=1)]
    matrix = forking.imported("scipy.sparse").coo_array((values, tuple(indices)), shape)
    stream = io.BytesIO()
    forking.imported("scipy.io").mmwrite(stream, matrix, symmetry="general")
    stream.seek(0)
    while stream.readline().startswith(b"%"):
        pass
    return stream.getbuffer()[stream.tell() :]


def _parse_matrix(
    text: bytes, lines: int, sizes: Sequence[int], field: str, value_columns: int
) -> tuple[list[np.ndarray], np.ndarray]:
    field = ("pattern", field, "complex")[value_columns]
    values, indices = scipy_read_coordinates(_file(f"coordinate {field} general\n{sizes[0]} {sizes[1]} {lines}", text))
    return list(indices), values.view(values.real.dtype).reshape(lines, -1)[:, :value_columns]


def _parse_words(
    text: bytes, lines: int, sizes: Sequence[int], columns: int
) -> tuple[list[np.ndarray], np.ndarray] | None:
    """A table with any number of indices, as a dense array of its numbers."""
    file = _file(f"array real general\n{lines * columns} 1", text.translate(_ONE_WORD_A_LINE))
    table = forking.imported("scipy.io").mmread(file, spmatrix=False).reshape(lines, columns)
    indices = [table[:, axis] - 1 for axis in range(len(sizes))]
    if any(index.min() < 0 or index.max() >= min(size, _EXACT_INTEGERS - 1) for index, size in zip(indices, sizes)):
        return None
    values = table[:, len(sizes) :]
    # SciPy adds each number to an array of zeros, which drops the sign of -0.
    if sizes and not values.all() and b"-" in text:
        return None
    return [index.astype(np.int64) for index in indices], values


def _file(header: str, text: bytes) -> io.BytesIO:
    return io.BytesIO(f"%%MatrixMarket matrix {header}\n".encode() + text)


@cache
def _has_scipy() -> bool:
    if importlib.util.find_spec("scipy") is None:
        return False
    release = re.findall(r"\d+", forking.imported("scipy").__version__)
    return tuple(map(int, release[:2])) >= _OLDEST_SCIPY


def _count_plain_lines(text: bytes, are_real: tuple[bool, ...]) -> int:
    """The number of lines, or 0 unless each has a plain number in each column and ends in a line feed."""
    out = np.empty(2, np.int64)
    native.call(follow_grammar, (), np.frombuffer(text, np.uint8), _grammar(are_real), out)
    state, lines = out.tolist()
    return lines if state == 0 and text.endswith(b"\n") else 0


@cache
def _grammar(are_real: tuple[bool, ...]) -> np.ndarray:
    """The steps of `follow_grammar` through lines of numbers such as -12, or in a real column such as -1.5e+03."""
    line_end = 5 * len(are_real)
    refused = line_end + 1
    steps = np.full((refused + 1, 2, 256), refused, np.uint16)
    # The second axis says whether digits came just before the character.
    no_digits = 0
    digits = 1
    either = slice(None)

    def allow(state: int, before: int | slice, characters: bytes, following: int) -> None:
        steps[state, before, list(characters)] = following

    for column, is_real in enumerate(are_real):
        start, signed, fraction, exponent, signed_exponent = range(5 * column, 5 * column + 5)
        allow(start, no_digits, _BLANKS, start)
        allow(start, no_digits, b"-", signed)
        if is_real:
            for state in (start, signed):
                allow(state, digits, b".", fraction)
                allow(state, digits, b"eE", exponent)
            allow(fraction, either, b"eE", exponent)
            allow(exponent, no_digits, b"+-", signed_exponent)
        for state in range(start, start + 5):
            before = either if state == fraction else digits
            allow(state, before, _BLANKS, start + 5)
            if start + 5 == line_end:
                allow(state, before, b"\n", 0)
    allow(line_end, no_digits, _BLANKS, line_end)
    allow(line_end, no_digits, b"\n", 0)
    return (steps * 512).ravel()
