"""What relies on the private parts of Python, NumPy, SciPy, onnx and llvmlite. Check this file at their new releases.

| Library | What is assumed | If that stops being true |
|---|---|---|
| Python | `os.environ` keeps its variables in the dict `_data`. | A small `tw.conv` takes 2 µs longer. |
| NumPy | An array's data pointer follows its object header. | Nothing runs. Its C interface fixes this. |
| SciPy | A CSR or CSC array has only the fields in `_SCIPY_FIELDS`. | A sparse transpose takes 8 µs longer. |
| SciPy | The two steps of `mmread` | A large Matrix Market file takes half as long again to read. |
| onnx | `onnx_ml_pb2.py` can be loaded by itself. | Without that file, all of onnx is imported. |
| llvmlite | `_version.py` names its release. | Cached kernels outlive an upgrade of LLVM. |
| llvmlite | Where its lock is | A fork, an exit or Ctrl-C during a call to LLVM is less safe. |
| llvmlite | How a pass manager is freed | Each compile leaks 90 kB. |
| llvmlite | The name of its shared library | LLVM stays in resident memory. |

This module imports none of them: every start imports it.
"""

import ctypes
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tilewright.support import forking
from tilewright.support.signals import signals_deferred

if TYPE_CHECKING:
    import numpy as np

SMAPS = Path("/proc/self/smaps")
_READ_ONLY_LLVM_MAPPING = r"(?m)^(\w+)-(\w+) r-[x-]p .*/libllvmlite[^/\n]*\n((?:[A-Z].*\n)*)"
# A page that was written is anonymous, unless it is in swap now.
_WRITTEN_KILOBYTES = r"(?m)^(?:Anonymous|Swap): +(\d+) kB"
# Word `id(x) // 8` is the first field after the head of the object x, where an array has its data's address.
_FIRST_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))
_SCIPY_FIELDS = {"_shape", "maxprint", "data", "indices", "indptr"}
_SCIPY_FIELDS_AND_FLAGS = {*_SCIPY_FIELDS, "_has_canonical_format", "_has_sorted_indices"}


def address_of(array: "np.ndarray") -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return _FIRST_FIELDS[id(array) >> 3]


def environment_watcher(*names: str) -> Callable[[], tuple[object, ...]]:
    """A function whose result changes with these environment variables, in a tenth of `os.environ.get`'s time."""
    keys = [name if os.name == "nt" else os.fsencode(name) for name in names]

    def watch() -> tuple[object, ...]:
        variables = getattr(os.environ, "_data", None)
        return tuple(map(os.environ.get, names) if variables is None else map(variables.get, keys))

    return watch


def scipy_compressed_like(like: Any, data: Any, indices: Any, indptr: Any, shape: tuple[int, ...]) -> Any:
    """`type(like)((data, indices, indptr), shape)` for valid arrays, without its slow checks."""
    kind: Any = type(like)
    is_known = kind.__module__.startswith("scipy.") and _SCIPY_FIELDS <= vars(like).keys() <= _SCIPY_FIELDS_AND_FLAGS
    # The constructor widens indices that cannot hold the shape.
    if not is_known or max(shape) >> 31:
        return kind((data, indices, indptr), shape)
    result = object.__new__(kind)
    vars(result).update(_shape=shape, maxprint=like.maxprint, data=data, indices=indices, indptr=indptr)
    return result


def scipy_read_coordinates(stream: Any) -> tuple[Any, tuple[Any, Any]]:
    """The values, rows and columns in a Matrix Market stream. `mmread` would start a pool of threads for each call."""
    io = forking.imported("scipy.io")
    open_cursor = _attribute_or_none(io, "_fast_matrix_market._get_read_cursor")
    read_body = _attribute_or_none(io, "_fast_matrix_market._read_body_coo")
    if open_cursor is None or read_body is None:
        matrix = io.mmread(stream, spmatrix=False)
        return matrix.data, matrix.coords
    cursor, _ = open_cursor(stream, parallelism=1)
    (values, coordinates), _ = read_body(cursor)
    return values, coordinates


@cache
def onnx_messages() -> ModuleType:
    """The module of ONNX's protobuf classes. It takes 15 ms to import, and the onnx package most of a second."""
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    path = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    if path is None or not path.is_file():
        return forking.imported("onnx")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    with forking.lock:
        spec.loader.exec_module(module)
    return module


@cache
def llvmlite_release() -> str:
    """A text that differs between releases of llvmlite. `importlib.metadata` takes 30 ms to find its version."""
    try:
        # This takes the import lock, as `forking.imported` does.
        with forking.lock, signals_deferred():
            package = importlib.util.find_spec("llvmlite")
        return Path(package.origin).with_name("_version.py").read_text("utf-8") if package and package.origin else ""
    except OSError:
        return ""


def llvm_call_lock(binding: ModuleType) -> "threading.RLock":
    """The lock that `llvmlite.binding` holds for each call to LLVM, whether we or numba make the call."""
    lock = _attribute_or_none(binding, "ffi.lib._lock._lock")
    return lock if isinstance(lock, type(forking.lock)) else threading.RLock()


def release_wholly(lock: Any) -> None:
    """Release a reentrant lock as many times as this thread holds it."""
    while lock._is_owned():
        lock.release()


def free_pass_manager(binding: ModuleType, manager: Any) -> None:
    """Free one of llvmlite's pass managers, whose own `close` frees nothing."""
    dispose = _attribute_or_none(binding, "newpassmanagers.NewPassManager._dispose") or type(manager).close
    dispose(manager)


@cache
def unwritten_llvm_mappings() -> list[tuple[int, int]]:
    """On Linux, the ranges of addresses at which LLVM's library is mapped, and is still equal to its file.

    Being read-only is not enough: the loader writes to some pages before it protects them.
    """
    try:
        listing = SMAPS.read_text(errors="replace")
    except OSError:
        return []
    return [
        (int(start, 16), int(stop, 16))
        for start, stop, sizes in re.findall(_READ_ONLY_LLVM_MAPPING, listing)
        if re.findall(_WRITTEN_KILOBYTES, sizes) == ["0", "0"]
    ]


def _attribute_or_none(module: Any, dotted_name: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), dotted_name.split("."), module)
