"""LLVM's names for the systems that Tilewright supports, beside x86 Linux."""

from dataclasses import replace

# On Windows, llvmlite adds "-elf" by itself: LLVM cannot load that system's own format.
WINDOWS = "x86_64-pc-windows-msvc-elf"
LINUX_ARM = "aarch64-unknown-linux-gnu"
MACOS_ARM = "arm64-apple-darwin23.0.0"


def on_system(target, triple):
    return replace(target, instructions=replace(target.instructions, triple=triple))
