"""The kernel language, CPU targets, LLVM and the disk cache. Nothing else imports llvmlite."""

from tilewright.jit.builder import Builder as Builder
from tilewright.jit.function import Status as Status
from tilewright.jit.kernel import Kernel as Kernel
from tilewright.jit.kernel import compile_kernel as compile_kernel
from tilewright.jit.kernel import load_together as load_together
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
