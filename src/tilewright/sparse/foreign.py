"""Finds the bridge to another library's sparse tensors, importing that library only when it is needed.

A bridge is a module with three functions: `convert(foreign)`, `export(ours)` and
`transpose(foreign, perm, sort, threads)`.
"""

import importlib
import sys
from functools import lru_cache
from types import ModuleType
from typing import Any

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.sparse.arrays import SparseArrays

# By the module in which a tensor's class, or one of its bases, is defined.
_BRIDGES = {"scipy.sparse": "scipy", "cupyx.scipy.sparse": "cupy", "torch": "torch", "paddle": "paddle"}
_PACKAGES = {"paddle": "paddlepaddle"}


def convert(foreign: Any) -> Any:
    """A SciPy, torch, Paddle or CuPy sparse tensor as a `CooTensor` or `CsrTensor`, on the CPU. It may share memory."""
    return foreign if isinstance(foreign, SparseArrays) else bridge_for(foreign).convert(foreign)


def bridge_for(foreign: Any) -> ModuleType:
    module = _bridge_for_class(foreign.__class__)
    if module is None or not hasattr(foreign, "shape"):
        raise InvalidArgumentError(
            f"A {type(foreign).__name__} is not a sparse tensor of Tilewright, SciPy, torch, Paddle or CuPy."
            " sparse.from_dense makes one of an array."
        )
    return module


def is_torch_tensor(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


@lru_cache(maxsize=64)
def _bridge_for_class(kind: type) -> ModuleType | None:
    for base in kind.__mro__:
        for package, library in _BRIDGES.items():
            if f"{base.__module__}.".startswith(f"{package}."):
                return bridge(library)
    return None


def bridge(library: str) -> ModuleType:
    try:
        return importlib.import_module(f"tilewright.sparse.with_{library}")
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise UnsupportedError(f"This needs {library}: pip install {_PACKAGES.get(library, library)}") from None
