"""The manual's examples build and run: here, under Wine and under QEMU. The other systems' objects link."""

import platform
import re
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.exporting.harness import export, needs, shell
from tests.models import build, node
from tests.service.harness import ROOT

PAGE = (ROOT / "docs" / "export.md").read_text("utf-8")
FILES = {"c": "main.c", "cmake": "CMakeLists.txt", "rust": "main.rs", "py": "main.py"}
IMAGE = (np.arange(3 * 224 * 224, dtype=np.float32) % 256 / 256).reshape(1, 3, 224, 224)
RANDOM = np.random.default_rng(0)
SOURCE = build(
    [node("Conv", "image w", "maps"), node("GlobalAveragePool", "maps", "means"), node("Flatten", "means")],
    {"image": IMAGE},
    {"w": RANDOM.standard_normal((8, 3, 1, 1), np.float32)},
    fixed=True,
)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


def write_project(folder, *options, source=SOURCE, targets=None):
    for language, name in FILES.items():
        (folder / name).write_text(re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1])
    export(source, folder / "net", *options, targets=targets)


def command_in_manual(start):
    return re.search(f"[\n`]({start} [^\n`]*)", PAGE)[1]


def logits(done):
    return np.array(done.stdout.split(), np.float32)


@pytest.fixture(scope="module")
def expected():
    return tw.load(SOURCE.SerializeToString())(IMAGE)[0]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """It has every target of this machine's architecture."""
    folder = tmp_path_factory.mktemp("project")
    write_project(folder, targets=[])
    return folder


@needs("cc", "cmake")
def test_c_with_cmake(project, expected):
    shell(command_in_manual("cmake -B"), project)
    assert np.array_equal(logits(shell("cmake-build/example", project)), expected)


@needs("cc")
def test_ctypes(project, expected):
    shell(command_in_manual("cc -shared"), project)
    assert np.array_equal(logits(shell(f"{sys.executable} -I -S main.py", project)), expected)


@needs("rustc")
def test_rust(project, expected):
    shell(command_in_manual("rustc"), project)
    assert np.array_equal(logits(shell("./main", project)), expected)


@needs("cc")
def test_a_thousand_opens_and_closes_leak_nothing(project, expected):
    repeating = "int example(void); int main(void) { for (int i = 0; i < 1000; i++) if (example()) return 1; }"
    (project / "repeating.c").write_text(repeating)
    shell("cc -O1 -c -Inet -Dmain=example main.c", project)
    shell("cc -fsanitize=leak repeating.c main.o net/net.o -pthread -lm -o repeating", project)
    assert np.array_equal(logits(shell("./repeating", project)), np.tile(expected, 1000))


@on_x86
@needs("cc", "qemu-x86_64-static")
def test_an_old_cpu_gets_a_status(project):
    shell("cc -Inet main.c net/net.o -pthread -lm -o plain", project)
    assert "none of the instruction sets" in shell("qemu-x86_64-static -cpu Nehalem plain", project, status=1).stderr


@on_x86
@needs("x86_64-w64-mingw32-gcc", "wine")
def test_windows_under_wine(tmp_path):
    """The kernel that transposes the Gemm's weights has so large a frame that it calls the stack probe."""
    nodes = [node("Conv", "image w", "maps"), node("GlobalAveragePool", "maps", "means"), node("Flatten", "means", "z")]
    weights = {"w": RANDOM.standard_normal((128, 3, 1, 1), "f"), "v": RANDOM.standard_normal((100, 128), "f")}
    source = build([*nodes, node("Gemm", "z v", transB=1)], {"image": IMAGE}, weights, fixed=True)
    expected = tw.load(source.SerializeToString())(IMAGE)[0]
    write_project(tmp_path, "--system=windows", source=source)
    shell("x86_64-w64-mingw32-gcc -Inet main.c net/net.obj -o example.exe", tmp_path)
    # Wine's services would hold a pipe open.
    settings = f"WINEPREFIX={tmp_path}/wine WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml,winedbg.exe= DISPLAY="
    done = shell(f"{settings} wine example.exe </dev/null >printed 2>log && cat printed", tmp_path)
    assert np.array_equal(logits(done), expected)


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64-static")
def test_arm_under_qemu(tmp_path, expected):
    write_project(tmp_path, "--system=linux-arm64", targets=[])
    shell("aarch64-linux-gnu-gcc -Inet main.c net/net.o -pthread -lm -o example", tmp_path)
    for cpu in ("neoverse-n1", "cortex-a53"):
        done = shell(f"qemu-aarch64-static -cpu {cpu} -L /usr/aarch64-linux-gnu example", tmp_path)
        np.testing.assert_allclose(logits(done), expected, atol=1e-5)


@needs("lld")
@pytest.mark.parametrize(
    ("system", "link"),
    [
        ("macos-arm64", "darwin -arch arm64"),
        ("macos-x86-64", "darwin -arch x86_64"),
        ("windows-arm64", "link /machine:arm64"),
    ],
)
def test_llvms_linker_takes_the_objects_that_nothing_here_can_run(system, link, tmp_path):
    """There is no C library for them here, so its functions stay undefined."""
    export(build([node("Neg", "x")], {"x": IMAGE}, fixed=True), tmp_path, f"--system={system}", targets=["baseline"])
    functions = [f"net_{name}" for name in ("open", "run", "free", "close", "error")]
    if system.startswith("macos"):
        options = "-dylib -platform_version macos 11 11 -undefined dynamic_lookup -fatal_warnings -o linked net.o"
    else:
        options = "/dll /noentry /force:unresolved /out:linked net.obj " + " ".join(f"/export:{x}" for x in functions)
    warnings = shell(f"lld -flavor {link} {options}", tmp_path).stderr
    assert (tmp_path / "linked").exists() and "symbol: net_" not in warnings
