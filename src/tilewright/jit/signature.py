"""What passes between a kernel and its caller: the arguments that it declares, and the status that it gives."""

import json
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Status(IntEnum):
    """Why a run stopped early. When several apply, the largest wins."""

    OK = 0
    PAUSED = 1
    BAD_INDEX = 2
    NEEDS_DIRECT_SUMS = 3
    STRAY_ACCESS = 4


class Parameter(NamedTuple):
    """One declared argument: a number (`length` is None), a tuple of `length` numbers, or a tensor of that rank."""

    name: str
    length: int | None = None
    dtype: np.dtype | None = None
    contiguous: bool = False


class Signature(NamedTuple):
    """What a caller needs to know about a traced kernel."""

    digest: str
    """The hash of its IR, target and LLVM version, which names its image."""
    parameters: tuple[Parameter, ...]

    @property
    def code_entry(self) -> str:
        return f"{self.digest}.kernel"

    def encoded(self) -> bytes:
        return json.dumps([self.digest, self.parameters], default=lambda dtype: dtype.str).encode()

    @classmethod
    def decoded(cls, content: bytes) -> "Signature":
        digest, rows = json.loads(content)
        parameters = [Parameter(*row) for row in rows]
        return cls(digest, tuple(x if x.dtype is None else x._replace(dtype=np.dtype(x.dtype)) for x in parameters))
