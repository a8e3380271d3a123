"""Every target, even one that this machine cannot run, gets self-contained vector code."""

import re

import pytest

from tilewright.jit import FLOAT32, FLOAT64
from tilewright.jit.kernel import assembly, trace
from tilewright.jit.target import AVX2, AVX512, BASELINE, NEON, NEON_DOT
from tilewright.kernels.convolution.direct import direct
from tilewright.kernels.convolution.winograd import WinogradOptions, winograd
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.kernels.elementwise.apply import Access, elementwise
from tilewright.kernels.elementwise.epilogue import EpilogueOperand, EpilogueOptions
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.products.gemm import Gemm, matmul
from tilewright.routines.formats.plain import plain
from tilewright.runtime import dispatch
from zoo.assembly import inner_loop

# A multiply-add on whole vectors, by the size of an element. The baseline has only a product.
MULTIPLY_ADD = {
    AVX512: {4: r"vfmadd\d+ps.*%zmm", 8: r"vfmadd\d+pd.*%zmm"},
    AVX2: {4: r"vfmadd\d+ps.*%ymm", 8: r"vfmadd\d+pd.*%ymm"},
    NEON: {4: r"fmla\s+v\d+\.4s", 8: r"fmla\s+v\d+\.2d"},
    BASELINE: {4: r"mulps", 8: r"mulpd"},
}
KERNELS = {
    matmul: lambda dtype: (),
    direct: lambda dtype: (2,),
    winograd: lambda dtype: (WinogradOptions(Scheme((2, 2), (3, 3)), dtype, 4, True),),
}
BIAS_AND_RELU = Formula.of("add", 2).then(Formula.of("relu"))

every_target = pytest.mark.parametrize("cpu", MULTIPLY_ADD, ids=lambda cpu: cpu.name)


def called_functions(text):
    """The symbols outside the kernel and its subroutines that an assembly listing refers to."""
    return set(re.findall(r"(?:callq[ \t]+|\tbl\t)(?!subroutine_)([A-Za-z_]\w*)", text))


def listing(cpu, function, *options):
    return assembly(trace(cpu, function, *options))


def innermost_loops(text):
    return re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbnz)\t.*\1$", text, re.MULTILINE)


@every_target
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("function", KERNELS, ids=lambda function: function.__name__)
def test_the_register_tile_is_a_loop_of_vector_multiply_adds(cpu, dtype, function):
    tile = cpu.gemm_tiles[0]
    epilogue = EpilogueOptions(BIAS_AND_RELU, (EpilogueOperand(dtype, by_row=False, by_channel=True),))
    text = listing(
        cpu,
        function,
        Gemm(plain(dtype), tile, dtype == FLOAT32, epilogue),
        *KERNELS[function](dtype),
    )
    counts = [len(re.findall(MULTIPLY_ADD[cpu][dtype.itemsize], body)) for _, body in innermost_loops(text)]
    assert tile.rows * tile.vectors * (cpu.lanes(dtype) if cpu.multiplies_by_lane else 1) in counts
    assert called_functions(text) == set()


@pytest.mark.parametrize("cpu", [AVX512, AVX2], ids=lambda cpu: cpu.name)
def test_vectors_are_spilled_to_aligned_places(cpu):
    gemm = Gemm(plain(FLOAT32), cpu.gemm_tiles[0], False, EpilogueOptions())
    options = WinogradOptions(Scheme((4, 4), (3, 3)), FLOAT32, cpu.lanes(FLOAT32), False)
    spills = re.findall(r"\t(vmov\w+)\t%[yz]mm\d+, -?\d*\(%r[sb]p\)", listing(cpu, winograd, gemm, options))
    assert spills and set(spills) <= {"vmovaps", "vmovapd", "vmovdqa", "vmovdqa64"}


@every_target
def test_activations_call_no_library(cpu):
    formula = Formula()
    for name in ("exp", "log", "sqrt", "tanh", "silu", "gelu", "hardswish"):
        formula = formula.then(Formula.of(name))
    assert called_functions(listing(cpu, elementwise, formula, ((FLOAT32, Access.CONTIGUOUS),), 1)) == set()


@every_target
def test_the_thread_pool_calls_no_library_by_name(cpu):
    assert called_functions(listing(cpu, dispatch.run_job) + listing(cpu, dispatch.serve)) == set()


@every_target
def test_a_call_to_the_c_library_is_found_in_the_listing(cpu):
    text = listing(cpu, elementwise, Formula.of("sin"), ((FLOAT32, Access.CONTIGUOUS),), 1)
    assert called_functions(text) == {"sin"}


@every_target
def test_every_tile_fits_the_registers(cpu):
    for rows, vectors in cpu.gemm_tiles:
        operands = rows + 2 if cpu.multiplies_by_lane else vectors + 1
        assert rows * vectors + operands <= cpu.registers


@pytest.mark.parametrize("cpu", [NEON, NEON_DOT], ids=["float32", "int8"])
def test_neon_multiplies_by_lane_and_keeps_its_tile_in_registers(cpu):
    loop = inner_loop(cpu, matmul, cpu.gemm_tiles[0])
    assert len(re.findall(r"(?:fmla|sdot)\t.*\[[0-3]\]$", loop, re.MULTILINE)) == 6 * 4 * 4
    assert not re.search(r"\[sp\b|\tdup\t|\tmov\tv", loop)


def test_arm_spins_on_an_instruction_that_takes_time():
    assert "\tisb" in listing(NEON, dispatch.serve)
