"""Each system's account of its CPUs gives cores and cache sizes. Made-up accounts let each be tested anywhere."""

import os
import struct

import llvmlite.binding as llvm
import psutil
import pytest

from tilewright.jit import host
from tilewright.jit.host import linux, macos, windows, x86
from tilewright.jit.target import TARGETS, host_targets

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
def facts(monkeypatch):
    """Gives the cores and the cache sizes that a system's module finds."""

    def forget():
        for function in (linux._count_cores, windows._cores):
            function.cache_clear()

    def find(system):
        forget()
        monkeypatch.setattr(host, "_system", system)
        return host.physical_cores(), host.cache_sizes.__wrapped__()

    yield find
    forget()


def test_this_machine_agrees_with_psutil():
    assert 1 <= host.physical_cores() <= (psutil.cpu_count(logical=False) or os.cpu_count())
    process = psutil.Process()
    if hasattr(process, "cpu_affinity") and len(process.cpu_affinity()) == os.cpu_count():
        assert host.physical_cores() == psutil.cpu_count(logical=False)


def test_every_target_has_this_machines_caches():
    for target in host_targets():
        assert {name: getattr(target, name) for name in host.cache_sizes()} == host.cache_sizes()
        assert 32 <= target.line_bytes <= 256 < target.l1_bytes <= target.l2_bytes


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ([0, 4], 1), ([0, 1, 5], 2), ([3, 9], 2)])
def test_linux_counts_the_cores_that_the_allowed_cpus_lie_on(facts, tmp_path, monkeypatch, allowed, cores):
    files = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    caches = [(1, "Data", "48K", "0,4"), (1, "Instruction", "32K", "0,4"), (2, "Unified", "4096K", "0-1,4-5")]
    for index, values in enumerate(caches):
        names = ("level", "type", "size", "shared_cpu_list", "coherency_line_size")
        files |= {f"cpu0/cache/index{index}/{name}": value for name, value in zip(names, (*values, 64))}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(linux, "CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(allowed), raising=False)
    assert facts(linux) == (cores, {"l1_bytes": 48 * KIB, "l2_bytes": 2 * MIB, "line_bytes": 64})


def test_linux_may_give_no_sizes(facts, tmp_path, monkeypatch):
    (folder := tmp_path / "cpu0/cache/index0").mkdir(parents=True)
    (folder / "level").write_text("1\n")
    monkeypatch.setattr(linux, "CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 2}, raising=False)
    assert facts(linux) == (3, {})


APPLE_SILICON = {
    "hw.physicalcpu": 10,
    "hw.cachelinesize": 128,
    "hw.l1dcachesize": 64 * KIB,
    "hw.l2cachesize": 4 * MIB,
    "hw.perflevel0.physicalcpu": 8,
    "hw.perflevel0.logicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 * KIB,
    "hw.perflevel0.l2cachesize": 12 * MIB,
    "hw.perflevel0.cpusperl2": 4,
}
INTEL_MAC = {
    "hw.physicalcpu": 6,
    "hw.logicalcpu": 12,
    "hw.cachelinesize": 64,
    "hw.l1dcachesize": 32 * KIB,
    "hw.l2cachesize": 256 * KIB,
}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (APPLE_SILICON, (8, {"l1_bytes": 128 * KIB, "l2_bytes": 3 * MIB, "line_bytes": 128})),
        (INTEL_MAC, (6, {"l1_bytes": 32 * KIB, "l2_bytes": 256 * KIB, "line_bytes": 64})),
    ],
    ids=["apple", "intel"],
)
def test_macos_describes_its_performance_cores(facts, monkeypatch, values, expected):
    monkeypatch.setattr(macos, "sysctl", lambda name: values.get(name, 0))
    assert facts(macos) == expected


@pytest.mark.parametrize(("affinity", "cores"), [(None, 5), (0b11, 1), (0b10110, 3)])
def test_windows_describes_a_cpu_with_two_kinds_of_core(facts, monkeypatch, affinity, cores):
    def core(mask, group=0):
        return struct.pack("<IIBB20xHQH6x", 0, 48, 0, 0, 1, mask, group)

    def cache(level, size, kind, mask):
        return struct.pack("<IIBBHII18xHQH6x", 2, 56, level, 8, 64, size, kind, 1, mask, 0)

    unified, instruction, data = range(3)
    records = {
        0: core(0b11) + core(0b1100) + core(0b10000) + core(0b100000) + core(0b11, group=1),
        2: cache(1, 48 * KIB, data, 0b11)
        + cache(1, 32 * KIB, instruction, 0b11)
        + cache(2, 1280 * KIB, unified, 0b11)
        + cache(2, 2 * MIB, unified, 0b110000)
        + cache(3, 24 * MIB, unified, 0b111111),
    }
    monkeypatch.setattr(windows, "records", records.get)
    monkeypatch.setattr(windows, "affinity", lambda: affinity)
    assert facts(windows) == (cores, {"l1_bytes": 48 * KIB, "l2_bytes": 1280 * KIB, "line_bytes": 64})


@pytest.mark.skipif(host.architecture() != "x86_64", reason="needs CPUID")
def test_the_features_of_this_cpu_are_those_that_llvm_finds():
    used = {name for target in TARGETS for name in target.instructions.features}
    assert host.features() == {name for name, is_present in llvm.get_host_cpu_features().items() if is_present} & used
    assert host.cpu_name() != "unknown"


@pytest.mark.parametrize(
    ("saved_state", "best"), [(0xE7, "avx512-vnni"), (0x07, "avx2-vnni"), (0x03, "baseline")], ids=["zmm", "ymm", "xmm"]
)
def test_an_x86_feature_counts_only_if_the_system_saves_its_registers(monkeypatch, saved_state, best):
    sapphire_rapids = {
        (0, 0): x86.Registers(0x20, 0x756E6547),
        (1, 0): x86.Registers(0x806F8, ecx=0x7FFEFBFF),
        (7, 0): x86.Registers(2, 0xF3BFBFFB, 0xBB417FEE),
        (7, 1): x86.Registers(0x1C30),
        (0x80000000, 0): x86.Registers(0x80000008),
        (0x80000001, 0): x86.Registers(ecx=0x121),
    }

    def execute(instruction, *leaf):
        return sapphire_rapids[leaf] if instruction == x86.CPUID else x86.Registers(saved_state)

    monkeypatch.setattr(x86, "execute", execute)
    assert next(target.name for target in TARGETS if target.instructions.features <= x86.features()) == best
    assert x86.intel_model() == "sapphirerapids"
