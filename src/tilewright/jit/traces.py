"""Keeps what tracing a kernel gave, so that a later process finds the kernel's code without tracing it again.

An entry is named by all that a trace depends on: the kernel's function and options, its `KernelTarget`, every source
file of Tilewright, and the versions of NumPy and LLVM. Cache sizes and fitted rates are no part of the name.
An entry holds JSON: the hash of the kernel's IR, and its parameters.
"""

import dataclasses
import enum
import sys
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import FunctionType

import numpy as np

from tilewright.jit.target import Target
from tilewright.support import internals
from tilewright.support.forking import imported
from tilewright.support.hashing import sha256
from tilewright.support.sources import source_digest

_SCALARS = (type(None), bool, int, float, str, bytes)


class _ForeignError(Exception):
    """Tilewright's sources do not settle what this value does, or its text does not tell it from another."""


def entry_name(target: Target, function: Callable[..., None], options: tuple[Hashable, ...]) -> str | None:
    """The name of a kernel's entry in the cache, or None for a kernel that has to be traced in every process."""
    if (sources := source_digest()) is None:
        return None
    try:
        kernel = _spelled_target(target.for_kernels) + spelled((function, options))
    except _ForeignError:
        return None
    # An experiment may set a constant beside the kernel without editing the file.
    constants = [(name, value) for name, value in function.__globals__.items() if type(value) in (bool, int, float)]
    key = f"{sources} {np.__version__} {internals.llvmlite_release()} {kernel} {constants}"
    return sha256(key.encode()).hexdigest()[:40] + ".trace"


def spelled(value: object) -> str:
    """A text that is the same in every process, and differs for values that could give different code."""
    if type(value) in _SCALARS or isinstance(value, np.number | np.bool_):
        return repr(value)
    if isinstance(value, np.dtype) and value.kind in "biuf":
        return value.str
    if isinstance(value, FunctionType | type):
        return _own_name(value)
    if isinstance(value, enum.Enum):
        return f"{_own_name(type(value))}.{value.name}"
    if isinstance(value, tuple):
        kind = "" if type(value) is tuple else _own_name(type(value))
        return f"{kind}({', '.join(map(spelled, value))})"
    if isinstance(value, frozenset):
        return f"{{{', '.join(sorted(map(spelled, value)))}}}"
    if dataclasses.is_dataclass(value):
        fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return _own_name(type(value)) + spelled(fields)
    if type(value) is imported("fractions").Fraction:
        return repr(value)
    raise _ForeignError


_spelled_target = lru_cache(maxsize=16)(spelled)


def _own_name(definition: FunctionType | type) -> str:
    """The full name of one of Tilewright's functions or classes. A lambda or a closure has none."""
    module = definition.__module__
    name = definition.__qualname__
    found: object = sys.modules.get(module) if module.startswith("tilewright.") else None
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not definition:
        raise _ForeignError
    return f"{module}.{name}"
