"""Calls one kernel on the caller's thread, for work so small that building a plan would take longer."""

import ctypes
import struct

import numpy as np

from tilewright.jit import Kernel, Status, Target
from tilewright.runtime.array import ABSOLUTE
from tilewright.runtime.memory import address_of

_Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_Context = ctypes.c_int64 * (ABSOLUTE + 1)


def call_now(target: Target, kernel: Kernel, *arrays: np.ndarray) -> Status:
    """Run task 0 of a kernel whose arguments are all gapless tensors of one axis, in the order it declares them."""
    words: list[int] = []
    for array, parameter in zip(arrays, kernel.parameters, strict=True):
        assert array.dtype == parameter.dtype and array.ndim == parameter.length == 1 and array.flags.c_contiguous
        bounds = (0, array.nbytes) if target.checked else ()
        words += (ABSOLUTE, address_of(array), *bounds, len(array), 1)
    context = _Context()
    _Function(kernel.code.address)(struct.pack(f"{len(words)}q", *words), context, 0, None)
    return Status(context[0])
