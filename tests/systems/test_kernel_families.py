"""Every kernel family runs on this system. On x86 Linux, each is also emitted for the others, and has to link there."""

import ast
import platform
import sys
from pathlib import Path

import pytest

from tests.systems.tour import TOUR
from tests.systems.triples import LINUX_ARM, MACOS_ARM, WINDOWS, on_system
from tilewright import kernels
from tilewright.jit import traces
from tilewright.jit.kernel import compilation_of, compile_kernel
from tilewright.jit.target import BASELINE, NEON
from tilewright.runtime import dispatch, openmp
from tilewright.runtime.walker.instructions import walk_schedule

IS_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"
# Each system, and what its loader has beside the C library. The baseline's few instructions need most calls.
SYSTEMS = {
    on_system(BASELINE, WINDOWS): {"__chkstk"},
    on_system(NEON, LINUX_ARM): set(),
    on_system(NEON, MACOS_ARM): set(),
}
# What the tour's kernels may call. All three C libraries export these.
C_FUNCTIONS = {"sin", "cos", "exp", "floor", "floorf", "ceil", "ceilf", "rint", "rintf", "trunc", "truncf", "memset"}


def family_names():
    """The functions in `kernels` that take a builder and return nothing, less those that others call as a stage."""
    modules = [ast.parse(path.read_bytes()) for path in Path(kernels.__file__).parent.rglob("*.py")]
    callers = [ast.parse(path.read_bytes()) for path in Path(kernels.__file__).parents[1].rglob("*.py")]
    calls = [node for module in callers for node in ast.walk(module) if isinstance(node, ast.Call) and node.args]
    stages = {last_name(call.func) for call in calls if last_name(call.args[0]) in ("k", "_k")}
    functions = [node for module in modules for node in module.body if isinstance(node, ast.FunctionDef)]
    takes_builder = [each for each in functions if ast.unparse(each.args).startswith("k: Builder")]
    return {each.name for each in takes_builder if ast.unparse(each.returns) == "None"} - stages


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


@pytest.mark.skipif(IS_X86_LINUX, reason="the next test runs them here")
@pytest.mark.parametrize("work", TOUR, ids=lambda work: work.__name__)
def test_the_families_give_right_answers(work):
    work()


@pytest.mark.skipif(not IS_X86_LINUX, reason="one system emits for all")
def test_every_family_links_on_other_systems(monkeypatch):
    variants, entry_name = (
        dict.fromkeys([dispatch.run_job, dispatch.serve, openmp.join_job, walk_schedule], ()),
        traces.entry_name,
    )

    def record(target, function, options):
        variants.setdefault(function, options)
        return entry_name(target, function, options)

    # The baseline's vectors are as wide as NEON's, so its options suit both.
    monkeypatch.setenv("TILEWRIGHT_ISA", "baseline")
    monkeypatch.setattr(traces, "entry_name", record)
    compilation_of.cache_clear()
    for work in TOUR:
        work()
    missing = family_names() - {function.__name__ for function in variants}
    assert not missing, f"Add work to tests/systems/tour.py that runs {', '.join(missing)}."
    for function, options in list(variants.items()):
        for target, extras in SYSTEMS.items():
            image = compile_kernel(target, function, *options).image
            assert set(image.imports) <= C_FUNCTIONS | extras, (function.__name__, target.instructions.triple)
