"""Finds the running CPU's features, as a word with one bit for each."""

from collections.abc import Iterable

from tilewright.exporting.host.systems import MacOS, system_of
from tilewright.jit import INT32, INT64, Builder, Value
from tilewright.jit.host import x86
from tilewright.jit.instruction_sets import DOT_PRODUCT

X86_FUNCTIONS = {"tw_cpuid": x86.CPUID, "tw_xgetbv": x86.XGETBV}
"""The names by which the host calls these instructions."""
_BITS = {name: 1 << number for number, name in enumerate([*x86.FEATURES, "neon", DOT_PRODUCT])}


def feature_bits(features: Iterable[str]) -> int:
    return sum(_BITS[name] for name in features)


def cpu_features(k: Builder) -> Value:
    if k.target.instructions.is_x86:
        return _x86_features(k)
    return _BITS["neon"] + _BITS[DOT_PRODUCT] * system_of(k).has_dot_product().astype(INT64)


def _x86_features(k: Builder) -> Value:
    # A virtual machine takes many microseconds for each CPUID, so each leaf is read once.
    wanted = sorted({(leaf, subleaf) for leaf, subleaf, *_ in x86.FEATURES.values()})
    last_leaves = {first: _execute(k, "tw_cpuid", first, 0)["eax"] for first in (0, x86.EXTENDED)}
    leaves = {place: _execute(k, "tw_cpuid", *place) for place in wanted}
    state = k.variable(0)
    with k.when((leaves[1, 0]["ecx"] & x86.OSXSAVE) > 0):
        state.value = _execute(k, "tw_xgetbv", 0, 0)["eax"]
    if isinstance(system_of(k), MacOS):
        # macOS saves the registers of AVX-512 only once a thread has used them.
        state.value |= k.select((state.value & x86.YMM_STATE).equals(x86.YMM_STATE), x86.ZMM_STATE, 0)
    found = k.index(0)
    for name, (leaf, subleaf, register, bit, needed) in x86.FEATURES.items():
        is_listed = (last_leaves[leaf & x86.EXTENDED] >= leaf) & ((leaves[leaf, subleaf][register] & 1 << bit) > 0)
        found |= k.select(is_listed & (state.value & needed).equals(needed), _BITS[name], 0)
    return found


def _execute(k: Builder, function: str, eax: int, ecx: int) -> dict[str, Value]:
    registers = k.local(INT32, 4)
    registers.store(0, value=k.index(eax).astype(INT32))
    registers.store(2, value=ecx)
    k.call_void(function, [registers.address])
    names = x86.Registers._fields
    return {name: registers.load(number).astype(INT64) & 0xFFFFFFFF for number, name in enumerate(names)}
