"""Tilewright reaches into llvmlite only where it is safe to."""

import os
import subprocess
import sys

from tests.service.harness import DEADLINE
from tilewright.support import internals

WITHOUT_PRIVATE_PARTS = """
import llvmlite.binding as llvm
import numpy as np

class Lock:
    def __enter__(self): pass
    def __exit__(self, *error): pass

llvm.ffi.lib._lock = Lock()
del llvm.newpassmanagers

import tilewright as tw

print(tw.conv(np.ones((1, 1, 4), np.float32), np.ones((1, 1, 2), np.float32)).sum())
"""


def test_a_release_without_the_private_parts_compiles_and_runs(tmp_path):
    script, environment = WITHOUT_PRIVATE_PARTS, os.environ | {"TILEWRIGHT_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=DEADLINE)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"6.0", b"")


def test_written_pages_stay_mapped_even_if_they_are_in_swap(tmp_path, monkeypatch):
    listing = "".join(
        f"{page}000-{page + 1}000 r--p 0 08:01 7 /lib/libllvmlite.so\nAnonymous:  {written} kB\nSwap:  {swapped} kB\n"
        for page, written, swapped in [(1, 0, 0), (2, 4, 0), (3, 0, 4)]
    )
    (tmp_path / "smaps").write_text(listing)
    monkeypatch.setattr(internals, "SMAPS", tmp_path / "smaps")
    assert internals.unwritten_llvm_mappings.__wrapped__() == [(0x1000, 0x2000)]
