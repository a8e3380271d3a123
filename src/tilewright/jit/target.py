"""The CPUs that kernels are compiled for: each is an instruction set, and numbers that only steer speed."""

import os
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import host, instruction_sets
from tilewright.jit.instruction_sets import InstructionSet
from tilewright.jit.timings import XEONS, Timings, on_xeon


class RegisterTile(NamedTuple):
    """A block of sums that stays in registers: `rows` rows by `vectors` vectors of columns."""

    rows: int
    vectors: int


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelTarget:
    """The part of a target that shapes a kernel's code. It is all that a kernel sees, and all that keys a trace."""

    instructions: InstructionSet
    checked: bool = False
    """Whether every load and store is tested against its buffer."""
    cheap_masks: bool = False
    """Whether a masked load or store costs no more than a plain one."""
    multiplies_by_lane: bool = False
    """Whether a multiply-add can take one factor from any lane of a register, so that one load serves several steps."""
    depthwise_taps: int = 7
    """The taps whose weights are in registers beside a depthwise tile: 8 sums + 7 weights + 1 input = 16."""
    epilogue_vectors: int = 4
    """How many vectors go through an epilogue together. It is a power of two. Four cut SiLU's time by a quarter."""
    line_bytes: int = 64
    """The size of a cache line, which is the step between prefetches."""
    farthest_prefetch_level: int = 2
    """The farthest cache that a prefetch may name. It is 1 on AMD: on Zen 5, loads still waited for lines that had been
    asked into L2, and asking them into L1 made float32 networks of 3x3 layers 5% faster."""
    winograd_input_lead: int = 2
    winograd_output_lead: int = 1
    """Fetching pixels this many patches ahead made layers whose maps outgrow L2 20 to 30% faster."""
    pool_lead_bytes: int = 2048
    """Fetching the pixels this far ahead made pools over large maps three times as fast on Zen 5."""

    @property
    def name(self) -> str:
        return self.instructions.name

    @property
    def vector_bytes(self) -> int:
        return self.instructions.vector_bytes

    @property
    def registers(self) -> int:
        return self.instructions.registers

    def lanes(self, dtype: np.dtype) -> int:
        return self.instructions.vector_bytes // dtype.itemsize


@dataclass(frozen=True, eq=False, kw_only=True)
class Target(KernelTarget):
    """All that is known of a CPU. The fields here choose algorithms and block sizes, and no kernel reads them."""

    gemm_tiles: tuple[RegisterTile, ...]
    """The tallest tile of each width. Eight rows is the limit: each takes an address register."""
    depthwise_pixels: int = 8
    """The sums of a depthwise tile. Two units with a latency of four cycles need eight."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    timings: Timings = Timings()

    @cached_property
    def for_kernels(self) -> KernelTarget:
        return KernelTarget(**{field.name: getattr(self, field.name) for field in fields(KernelTarget)})


# A tile takes rows x vectors sums, one register for each vector of weights and one for the pixel: 6x4 is 29 of 32.
_TILES_32 = (RegisterTile(6, 4), RegisterTile(8, 3), RegisterTile(5, 5), RegisterTile(8, 2), RegisterTile(8, 1))
_TILES_16 = (RegisterTile(6, 2), RegisterTile(4, 3), RegisterTile(8, 1))
# By lane, each row takes a register for its pixels, and the weights take turns in two: 6x4 and 5x5 take all 32.
_TILES_BY_LANE = (RegisterTile(6, 4), RegisterTile(7, 3), RegisterTile(5, 5), RegisterTile(8, 2), RegisterTile(8, 1))

BASELINE = Target(
    instructions=instruction_sets.BASELINE,
    # Without FMA, each product needs a register of its own.
    gemm_tiles=(RegisterTile(5, 2), RegisterTile(8, 1)),
    epilogue_vectors=1,
    timings=Timings(multiply_adds=1, int16_cycles=1.0, byte_cycles=3.0),
)
# Without VNNI, int16 products take two instructions and bytes three. On AVX-512 these share the two ports that floats
# use. AVX2 has further ports for the additions: on Zen 3, int16 terms went 1.4 times as fast as floats.
AVX2 = Target(
    instructions=instruction_sets.AVX2,
    gemm_tiles=_TILES_16,
    epilogue_vectors=2,
    timings=Timings(int16_cycles=0.71, byte_cycles=1.0),
)
AVX512 = Target(
    instructions=instruction_sets.AVX512,
    gemm_tiles=_TILES_32,
    cheap_masks=True,
    timings=Timings(int16_cycles=1.0, byte_cycles=1.5),
)
NEON = Target(
    instructions=instruction_sets.NEON,
    gemm_tiles=_TILES_BY_LANE,
    multiplies_by_lane=True,
    depthwise_pixels=16,  # Four pipes with a latency of four cycles.
    # The pipes of Neoverse V2, as LLVM models it, with nothing fitted. The same code fills a core that has two.
    timings=Timings(multiply_adds=4, loads_per_cycle=3),
)

# With VNNI or ARM's dot product, a step of integer products takes as long as a step of floats.
AVX2_VNNI = replace(
    AVX2,
    instructions=AVX2.instructions.extended("avx2-vnni", instruction_sets.AVX_VNNI),
    timings=AVX2.timings._replace(int16_cycles=0.5, byte_cycles=0.5),
)
AVX512_VNNI = replace(
    AVX512,
    instructions=AVX512.instructions.extended("avx512-vnni", instruction_sets.AVX512_VNNI),
    timings=AVX512.timings._replace(int16_cycles=0.5, byte_cycles=0.5),
)
NEON_DOT = replace(
    NEON,
    instructions=NEON.instructions.extended("neon-dot", instruction_sets.DOT_PRODUCT),
    timings=NEON.timings._replace(byte_cycles=0.25),
)

TARGETS = (AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, NEON_DOT, NEON, BASELINE)
"""Every target, best first."""


def baseline_beside(target: Target) -> Target:
    """The baseline for the same architecture and system."""
    return replace(BASELINE, instructions=replace(BASELINE.instructions, triple=target.instructions.triple))


@cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this machine can run, best first, with its cache sizes and rates."""
    caches: dict[str, Any] = host.cache_sizes() | ({"farthest_prefetch_level": 1} if host.is_amd() else {})
    return tuple(
        replace(target, instructions=instructions, timings=_host_timings(target), **caches)
        for target in TARGETS
        if (instructions := instruction_sets.on_host(target.instructions))
    )


def _host_timings(target: Target) -> Timings:
    return on_xeon(target.timings) if host.intel_model() in XEONS else target.timings


def current_target() -> Target:
    """The best target of this machine, under the cap `TILEWRIGHT_ISA` and the switch `TILEWRIGHT_CHECK`."""
    cap = os.environ.get("TILEWRIGHT_ISA", "").lower()
    checked = os.environ.get("TILEWRIGHT_CHECK", "") not in ("", "0")
    return _choose(cap, checked)


@cache
def _choose(cap: str, checked: bool) -> Target:
    names = [target.name for target in TARGETS]
    if cap and cap not in names:
        raise InvalidArgumentError(f"TILEWRIGHT_ISA is {cap!r}, but must be one of {', '.join(names)}.")
    allowed = names[names.index(cap) :] if cap else names
    return replace(next(target for target in host_targets() if target.name in allowed), checked=checked)
