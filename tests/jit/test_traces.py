"""A later process finds a kernel without tracing it, unless anything that the kernel is made from has changed."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import tilewright
from tilewright.jit import FLOAT32, FLOAT64, cache, current_target
from tilewright.jit.timings import on_xeon
from tilewright.jit.traces import entry_name
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.elementwise.reorder import reorder

KERNEL = """
from tilewright.jit import INT64
from tilewright.kernels.answer_part import number

def answer(k):
    k.tensor("out", INT64, 1).store(0, value=number())
"""
PROGRAM = """
import os, sys
import numpy as np
from tilewright.jit import compile_kernel, current_target, kernel
from tilewright.kernels import answer, answer_part
from tilewright.runtime.immediate import call_now

if sys.argv[1:]:
    with open(answer_part.__file__, "w") as file:
        file.write(sys.argv[1])
if sys.argv[2:]:
    os.utime(answer_part.__file__, (1e9, 1e9))
traces, trace = [], kernel.trace
kernel.trace = lambda *arguments: traces.append(1) or trace(*arguments)
out = np.zeros(1, np.int64)
call_now(current_target(), compile_kernel(current_target(), answer.answer), out)
print(out[0], len(traces))
"""


def test_a_trace_is_reused_until_a_function_that_the_kernel_calls_is_edited(tmp_path):
    kernels = shutil.copytree(Path(tilewright.__file__).parent, tmp_path / "tilewright") / "kernels"
    (kernels / "answer.py").write_text(KERNEL)
    (kernels / "answer_part.py").write_text("def number(): return 1")

    def answer_and_traces(*edit):
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "TILEWRIGHT_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-c", PROGRAM, *edit]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()

    assert [answer_and_traces(), answer_and_traces()] == [["1", "1"], ["1", "0"]]
    # This process has loaded the old function, so it must not store its trace under the new source.
    assert answer_and_traces("def number(): return 22") == ["1", "1"]
    assert answer_and_traces() == ["22", "1"]
    # An upgrade may keep the files' old times. Windows' ctime, the time of creation, would not show it.
    if sys.platform != "win32":
        assert answer_and_traces("def number(): return 333", "backdated") == ["22", "1"]
        assert answer_and_traces() == ["333", "1"]


def test_options_and_targets_that_differ_have_entries_of_their_own():
    target = current_target()
    options = [1, True, 1.0, "1", (1,), 0.0, -0.0, None, FLOAT32, FLOAT64, Formula(), (1, ()), Formula.of("relu")]
    names = [entry_name(target, reorder, (option,)) for option in options]
    names += [
        entry_name(other, reorder, (1,)) for other in (replace(target, checked=True), replace(target, line_bytes=1))
    ]
    assert None not in names and len(set(names)) == len(names)
    assert entry_name(replace(target), reorder, (1,)) == names[0]


def test_cache_sizes_and_rates_share_an_entry():
    target = current_target()
    other = replace(target, l1_bytes=1, l2_bytes=2, timings=on_xeon(target.timings))
    assert entry_name(other, reorder, (1,)) == entry_name(target, reorder, (1,))


@pytest.mark.parametrize("foreign", [lambda k: None, shutil.copy, object(), Path("a")])
def test_a_kernel_with_a_part_from_elsewhere_has_no_entry(foreign):
    assert entry_name(current_target(), reorder, ((foreign,),)) is None
    assert entry_name(current_target(), foreign, ()) is None


def test_the_oldest_traces_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_TRACES", 4)
    for age, name in enumerate("abcde"):
        cache.write(f"{name}.trace", b"[]")
        os.utime(tmp_path / f"{name}.trace", (0, 1000 - age))
    cache.trim_traces()
    assert sorted(os.listdir(tmp_path)) == ["a.trace", "b.trace"]
