"""How much of a core's peak the register tile's inner loop reaches in llvm-mca, which needs no such core.

llvm-mca models a core's pipelines, and takes every load to hit L1. It says whether a loop can fill them, and times
nothing.
"""

import re
import shutil
import subprocess
from typing import Annotated, NamedTuple

import typer

from benchmarks.report import Report, run
from tilewright.errors import UnsupportedError
from tilewright.jit import Target
from tilewright.jit.products import has_dot_products
from tilewright.jit.target import AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, NEON, NEON_DOT
from tilewright.kernels.convolution.direct import direct
from tilewright.kernels.peak import chains
from tilewright.kernels.products.gemm import matmul
from zoo.assembly import KERNELS, MULTIPLY_ADD, inner_loop
from zoo.tables import Table

PROMISED = 0.9
ITERATIONS = 200


class Core(NamedTuple):
    name: str
    """LLVM's name for the core."""
    target: Target
    multiply_add: str
    """The instruction, with {} for the register of its sums."""


CORES = (
    Core("neoverse-n1", NEON, "fmla v{}.4s, v30.4s, v31.4s"),
    Core("neoverse-v2", NEON, "fmla v{}.4s, v30.4s, v31.4s"),
    Core("skylake-avx512", AVX512, "vfmadd231ps %zmm30, %zmm31, %zmm{}"),
    Core("sapphirerapids", AVX512, "vfmadd231ps %zmm30, %zmm31, %zmm{}"),
    Core("alderlake", AVX2, "vfmadd231ps %ymm14, %ymm15, %ymm{}"),
)
DOT_CORES = (
    Core("neoverse-n1", NEON_DOT, "sdot v{}.4s, v30.16b, v31.16b"),
    Core("neoverse-v2", NEON_DOT, "sdot v{}.4s, v30.16b, v31.16b"),
    Core("icelake-server", AVX512_VNNI, "vpdpbusd %zmm30, %zmm31, %zmm{}"),
    Core("sapphirerapids", AVX512_VNNI, "vpdpbusd %zmm30, %zmm31, %zmm{}"),
    Core("alderlake", AVX2_VNNI, "{{vex}} vpdpbusd %ymm14, %ymm15, %ymm{}"),
)


def multiply_adds_per_cycle(program: str, core: Core, assembly: str) -> float:
    """The steady rate, from the second half of a run, so that filling and draining the pipeline do not count."""

    def cycles(iterations: int) -> int:
        options = [f"-mtriple={core.target.instructions.triple}", f"-mcpu={core.name}", f"-iterations={iterations}"]
        done = subprocess.run([program, *options], input=assembly, capture_output=True, text=True)
        if done.returncode or "not a recognized processor" in done.stderr:
            raise UnsupportedError(f"{program} cannot model {core.name}: {done.stderr.strip()}")
        return int(re.search(r"Total Cycles:\s+(\d+)", done.stdout)[1])

    return len(MULTIPLY_ADD.findall(assembly)) * ITERATIONS / (cycles(2 * ITERATIONS) - cycles(ITERATIONS))


def peak(program: str, core: Core) -> float:
    """What the model gives a loop of nothing but independent multiply-adds."""
    sums = range(chains(core.target))
    return multiply_adds_per_cycle(program, core, "".join(f"\t{core.multiply_add.format(each)}\n" for each in sums))


def main(
    program: Annotated[str, typer.Option(help="llvm-mca, of LLVM 19 or later.")] = "llvm-mca-19",
    every_tile: Annotated[bool, typer.Option(help="Add the tiles for other numbers of channels.")] = False,
) -> Report:
    """Print each inner loop's share of each core's peak, and fail if a main tile is under 90%."""
    if shutil.which(program) is None:
        raise UnsupportedError(f"There is no {program}. Install Debian's llvm-19, or name another with --program.")
    rows = []
    loops = {}
    main_shares = []
    for core in (*CORES, *DOT_CORES):
        most = peak(program, core)
        target = core.target
        for tile in target.gemm_tiles if every_tile else target.gemm_tiles[:1]:
            cells = dict.fromkeys(KERNELS, "")
            # Winograd has no form for bytes.
            for kernel in (matmul, direct) if has_dot_products(target) else KERNELS:
                key = (target.name, kernel, tile)
                if key not in loops:
                    loops[key] = inner_loop(target, kernel, tile)
                share = multiply_adds_per_cycle(program, core, loops[key]) / most
                cells[kernel] = f"{share:.0%}"
                if tile == target.gemm_tiles[0]:
                    main_shares.append(share)
            title = core.name + (", int8" if has_dot_products(target) else "")
            rows.append([title, f"{tile.rows}x{tile.vectors}", f"{most:.1f}", *cells.values()])
    header = ["Core", "Tile", "Peak in a cycle", *(kernel.__name__ for kernel in KERNELS)]
    yield Table(header, rows, "pipelines")
    if min(main_shares) < PROMISED:
        raise typer.Exit(1)


if __name__ == "__main__":
    run(main)
