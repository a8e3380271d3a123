"""The CPUs that kernels are compiled for, each a record of numbers."""

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import host
from tilewright.jit.timings import XEONS, Timings, on_xeon

VNNI = "vnni"
DOT_PRODUCT = "dot product"
"""Features: x86's and ARM's instructions that add several integer products to a lane of sums."""


class RegisterTile(NamedTuple):
    """A block of sums that stays in registers: `rows` pixels by `vectors` vectors of channels."""

    rows: int
    vectors: int


@dataclass(frozen=True, eq=False)
class Target:
    """What a kernel and a cost model need to know about a CPU."""

    name: str
    triple: str
    cpu: str
    vector_bytes: int
    registers: int
    gemm_tiles: tuple[RegisterTile, ...]
    """The tallest tile of each width. Eight rows is the limit: each takes an address register."""
    cheap_masks: bool = False
    """Whether a masked load or store costs no more than a plain one."""
    multiplies_by_lane: bool = False
    """Whether a multiply-add can take one factor from any lane of a register, so that one load serves several steps."""
    timings: Timings = Timings()
    depthwise_pixels: int = 8
    """The sums of a depthwise tile. Two units with a latency of four cycles need eight."""
    depthwise_taps: int = 7
    """The taps whose weights are in registers beside them: 8 sums + 7 weights + 1 input = 16."""
    epilogue_vectors: int = 4
    """How many vectors go through an epilogue together. It is a power of two. Four cut SiLU's time by a quarter."""
    features: frozenset[str] = frozenset()
    line_bytes: int = 64
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    checked: bool = False
    """Whether every load and store is tested against its buffer."""

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def multiply_adds(self) -> float:
        """Vector multiply-adds of floats in one cycle."""
        return self.timings.multiply_adds

    def with_feature(self, feature: str) -> "Target":
        """With such an instruction, a step of integer products takes as long as a step of floats."""
        cycles = 1 / self.multiply_adds
        int16_cycles = cycles if feature == VNNI else self.timings.int16_cycles
        timings = replace(self.timings, int16_cycles=int16_cycles, byte_cycles=cycles)
        return replace(self, features=self.features | {feature}, timings=timings)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


# A tile takes rows x vectors sums, one register for each vector of weights and one for the pixel: 6x4 is 29 of 32.
_TILES_32 = (RegisterTile(6, 4), RegisterTile(8, 3), RegisterTile(5, 5), RegisterTile(8, 2), RegisterTile(8, 1))
_TILES_16 = (RegisterTile(6, 2), RegisterTile(4, 3), RegisterTile(8, 1))
# By lane, each row takes a register for its pixels, and the weights take turns in two: 6x4 and 5x5 take all 32.
_TILES_BY_LANE = (RegisterTile(6, 4), RegisterTile(7, 3), RegisterTile(5, 5), RegisterTile(8, 2), RegisterTile(8, 1))
_X86 = "x86_64-unknown-linux-gnu"

# Without VNNI, int16 products take two instructions and bytes three. On AVX-512 these share the two ports that floats
# use. AVX2 has further ports for the additions: on Zen 3, int16 terms went 1.4 times as fast as floats.
_AVX512_TIMINGS = Timings(int16_cycles=1.0, byte_cycles=1.5)
_AVX2_TIMINGS = Timings(int16_cycles=0.71, byte_cycles=1.0)
_BASELINE_TIMINGS = Timings(multiply_adds=1, int16_cycles=1.0, byte_cycles=3.0)
# The pipes of Neoverse V2, as LLVM models it, with nothing fitted. The same code fills a core that has two.
_NEON_TIMINGS = Timings(multiply_adds=4, loads_per_cycle=3)

# Generic CPU levels, not the host's model: the code is as fast, and a cached kernel serves every CPU of its level.
AVX512 = Target("avx512", _X86, "x86-64-v4", 64, 32, _TILES_32, cheap_masks=True, timings=_AVX512_TIMINGS)
AVX2 = Target("avx2", _X86, "x86-64-v3", 32, 16, _TILES_16, timings=_AVX2_TIMINGS, epilogue_vectors=2)
NEON = Target(
    "neon",
    "aarch64-unknown-linux-gnu",
    "generic",
    16,
    32,
    _TILES_BY_LANE,
    multiplies_by_lane=True,
    timings=_NEON_TIMINGS,
    depthwise_pixels=16,  # Four pipes with a latency of four cycles.
)
# Without FMA, each product needs a register of its own.
BASELINE = Target(
    "baseline",
    _X86,
    "generic",
    16,
    16,
    (RegisterTile(5, 2), RegisterTile(8, 1)),
    timings=_BASELINE_TIMINGS,
    epilogue_vectors=1,
)

_AVX2_FEATURES = {"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}
_NEEDS: tuple[tuple[Target, set[str]], ...] = (
    (AVX512, _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}),
    (AVX2, _AVX2_FEATURES),
    (NEON, {"neon"}),
    (BASELINE, set()),
)
# The feature that each level may have, and LLVM's name for it.
_FEATURES = {"avx512": (VNNI, "avx512vnni"), "avx2": (VNNI, "avxvnni"), "neon": (DOT_PRODUCT, "dotprod")}


@cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this machine can run, best first."""
    triple = llvm.get_process_triple()
    features = host.arm_features() if triple.startswith(("aarch64", "arm64")) else _llvm_features()
    return tuple(
        replace(_with_timings(_with_features(target, features)), triple=triple, **host.cache_sizes())
        for target, needs in _NEEDS
        if needs <= features
    )


def _llvm_features() -> set[str]:
    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        return set()


def _with_features(target: Target, host_features: set[str]) -> Target:
    feature, llvm_name = _FEATURES.get(target.name, ("", ""))
    return target.with_feature(feature) if llvm_name in host_features else target


def _with_timings(target: Target) -> Target:
    return replace(target, timings=on_xeon(target.timings)) if cpu_name() in XEONS else target


def current_target() -> Target:
    """The best target of this machine, under the cap `TILEWRIGHT_ISA` and the switch `TILEWRIGHT_CHECK`."""
    return _choose(
        os.environ.get("TILEWRIGHT_ISA", "").lower(), os.environ.get("TILEWRIGHT_CHECK", "") not in ("", "0")
    )


def cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


@cache
def _choose(cap: str, checked: bool) -> Target:
    names = [target.name for target, _ in _NEEDS]
    if cap and cap not in names:
        raise InvalidArgumentError(f"TILEWRIGHT_ISA is {cap!r}, but must be one of {', '.join(names)}.")
    allowed = names[names.index(cap) :] if cap else names
    return replace(next(target for target in host_targets() if target.name in allowed), checked=checked)
