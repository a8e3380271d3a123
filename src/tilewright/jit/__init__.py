"""The kernel language, CPU targets, LLVM and the disk cache. Nothing else imports llvmlite.

Each name is imported on first use, because a compiled model starts without the kernel language.
"""

from typing import TYPE_CHECKING

from tilewright.support.lazy import lazy_exports

if TYPE_CHECKING:
    from tilewright.jit.builder import Builder as Builder
    from tilewright.jit.effort import Effort as Effort
    from tilewright.jit.kernel import Kernel as Kernel
    from tilewright.jit.kernel import compile_kernel as compile_kernel
    from tilewright.jit.kernel import load_together as load_together
    from tilewright.jit.signature import Status as Status
    from tilewright.jit.target import KernelTarget as KernelTarget
    from tilewright.jit.target import RegisterTile as RegisterTile
    from tilewright.jit.target import Target as Target
    from tilewright.jit.target import current_target as current_target
    from tilewright.jit.value import BOOL as BOOL
    from tilewright.jit.value import FLOAT32 as FLOAT32
    from tilewright.jit.value import FLOAT64 as FLOAT64
    from tilewright.jit.value import INT8 as INT8
    from tilewright.jit.value import INT16 as INT16
    from tilewright.jit.value import INT32 as INT32
    from tilewright.jit.value import INT64 as INT64
    from tilewright.jit.value import TABLE as TABLE
    from tilewright.jit.value import UINT8 as UINT8
    from tilewright.jit.value import Index as Index
    from tilewright.jit.value import Operand as Operand
    from tilewright.jit.value import Value as Value
    from tilewright.jit.value import Variable as Variable
    from tilewright.jit.view import View as View

_MODULES = {
    "tilewright.jit.builder": ["Builder"],
    "tilewright.jit.effort": ["Effort"],
    "tilewright.jit.signature": ["Status"],
    "tilewright.jit.kernel": ["Kernel", "compile_kernel", "load_together"],
    "tilewright.jit.target": ["KernelTarget", "RegisterTile", "Target", "current_target"],
    "tilewright.jit.value": [
        "BOOL",
        "FLOAT32",
        "FLOAT64",
        "INT8",
        "INT16",
        "INT32",
        "INT64",
        "TABLE",
        "UINT8",
        "Index",
        "Operand",
        "Value",
        "Variable",
    ],
    "tilewright.jit.view": ["View"],
}
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(__name__, _MODULES)
