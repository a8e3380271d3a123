"""LLVM's names for the systems that Tilewright supports, beside x86 Linux."""

from dataclasses import replace

WINDOWS = "x86_64-pc-windows-msvc"
LINUX_ARM = "aarch64-unknown-linux-gnu"
MACOS_ARM = "aarch64-apple-darwin"


def on_system(target, triple):
    return replace(target, instructions=replace(target.instructions, triple=triple))
