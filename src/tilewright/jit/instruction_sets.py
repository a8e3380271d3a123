"""The instruction sets that kernels are compiled for. They alone decide whether code can run on a CPU."""

from dataclasses import dataclass, field, replace

from tilewright.jit import host

AVX_VNNI = "avxvnni"
AVX512_VNNI = "avx512vnni"
DOT_PRODUCT = "dotprod"
"""LLVM's names for x86's and ARM's instructions that add several integer products to a lane of sums."""


@dataclass(frozen=True)
class InstructionSet:
    """The instructions and registers that a kernel may use."""

    name: str
    triple: str
    cpu: str
    """LLVM's generic level of CPU, not the host's model: the code is as fast, and it serves every CPU of the level."""
    vector_bytes: int
    registers: int
    # The order in which a set prints differs between processes.
    features: frozenset[str] = field(default=frozenset(), repr=False)
    """LLVM's names for all that a CPU must have. A kernel adds one that `cpu` lacks to its builder's `features`."""

    def extended(self, name: str, *features: str) -> "InstructionSet":
        return replace(self, name=name, features=self.features.union(features))

    def on(self, architecture: str, system: str) -> "InstructionSet":
        """The same set for one of `SYSTEMS`. Only the baseline serves both architectures."""
        return replace(self, triple=f"{architecture}-{SYSTEMS[system]}")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    @property
    def vnni(self) -> str | None:
        """The feature that gives VNNI to vectors of this set's width, if the set has it."""
        feature = AVX512_VNNI if self.vector_bytes == 64 else AVX_VNNI
        return feature if feature in self.features else None


SYSTEMS = {"linux": "unknown-linux-gnu", "windows": "pc-windows-msvc", "macos": "apple-darwin"}
"""What follows the architecture in LLVM's triple. Code serves one system, because each calls functions its own way."""
X86 = f"x86_64-{SYSTEMS['linux']}"
ARM = f"aarch64-{SYSTEMS['linux']}"
_LEVEL_3 = frozenset({"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"})
_LEVEL_4 = _LEVEL_3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

BASELINE = InstructionSet("baseline", X86, "generic", vector_bytes=16, registers=16)
AVX2 = InstructionSet("avx2", X86, "x86-64-v3", vector_bytes=32, registers=16, features=_LEVEL_3)
AVX512 = InstructionSet("avx512", X86, "x86-64-v4", vector_bytes=64, registers=32, features=_LEVEL_4)
NEON = InstructionSet("neon", ARM, "generic", vector_bytes=16, registers=32, features=frozenset({"neon"}))


def on_host(instructions: InstructionSet) -> InstructionSet | None:
    """The instruction set with this process's triple, or None if this CPU lacks one of its features."""
    if not instructions.features <= host.features():
        return None
    return instructions.on(host.architecture(), host.system())
