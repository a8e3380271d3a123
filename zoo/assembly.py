"""Finds the register tile's inner loop in a kernel's assembly."""

import re

from tilewright.jit import FLOAT32, UINT8, RegisterTile, Target
from tilewright.jit.kernel import assembly, trace
from tilewright.jit.products import byte_products, has_dot_products
from tilewright.kernels.convolution.direct import direct
from tilewright.kernels.convolution.winograd import WinogradOptions, winograd
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.products.gemm import Gemm, matmul
from tilewright.routines.formats.bytes import Bytes
from tilewright.routines.formats.plain import plain

KERNELS = {matmul: (), direct: (2,), winograd: (WinogradOptions(Scheme((4, 4), (3, 3)), FLOAT32, 4, False),)}
_LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:\t.*\n)*?\t(?:j\w+|b\.\w+|cbnz)\t.*\1)$", re.MULTILINE)
MULTIPLY_ADD = re.compile(r"\b(?:fmla|vfmadd\d+ps|sdot|vpdpbusd)\b")


def inner_loop(target: Target, kernel, tile: RegisterTile) -> str:
    """The assembly of the register tile's loop, which is known by its number of multiply-adds.

    It multiplies bytes on a target that has dot products, and else floats.
    """
    number_format = Bytes(UINT8, byte_products(target)) if has_dot_products(target) else plain(FLOAT32)
    k = trace(target, kernel, Gemm(number_format, tile, False, EpilogueOptions()), *KERNELS[kernel])
    loops = [f"{label}:\n{body}\n" for label, body in _LOOP.findall(assembly(k))]
    count = tile.rows * tile.vectors * (target.lanes(number_format.types.sums) if target.multiplies_by_lane else 1)
    return next(loop for loop in loops if len(MULTIPLY_ADD.findall(loop)) == count)
