"""`install()` and `tilewright exec`, each in a process of its own."""

import os
import subprocess
import sys
import textwrap
import venv

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.models import build, node
from tilewright.onnxruntime.environment import VERSION

IS_OURS = """
import importlib.metadata, importlib.util
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi import _pybind_state
import onnxruntime, tilewright.onnxruntime as ours
assert onnxruntime is ours and InferenceSession is ours.InferenceSession
assert InvalidArgument is _pybind_state.InvalidArgument is ours.capi.onnxruntime_pybind11_state.InvalidArgument
assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.capi")
assert importlib.metadata.version("onnxruntime")
print("ours")
"""
INSTALL = "import tilewright.onnxruntime as ours; ours.install(); ours.install()\n"
HIDE_THE_REAL_ONE = """
import sys
from importlib.machinery import PathFinder
class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "onnxruntime" else PathFinder.find_spec(name, *rest)
    @classmethod
    def find_distributions(cls, context):
        return [] if context.name == "onnxruntime" else PathFinder.find_distributions(context)
sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""
EXEC = ("-m", "tilewright", "exec")


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder that holds `script` as program.py."""

    def run(*arguments, script=""):
        (tmp_path / "program.py").write_text(textwrap.dedent(script))
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, input="typed", timeout=120)
        return done.returncode, done.stdout, done.stderr

    return run


def test_importing_tilewright_or_the_stand_in_installs_nothing(python):
    script = """
        import sys, tilewright
        assert "tilewright.onnxruntime" not in sys.modules
        import tilewright.onnxruntime
        assert "onnxruntime" not in sys.modules
    """
    assert python("program.py", script=script) == (0, "", "")


@pytest.mark.parametrize("before", ["", HIDE_THE_REAL_ONE], ids=["beside the real one", "alone"])
def test_install_takes_over_the_name_and_its_submodules(python, before):
    assert python("program.py", script=before + INSTALL + IS_OURS) == (0, "ours\n", "")


def test_a_late_install_takes_over_with_a_warning(python):
    status, stdout, stderr = python("program.py", script="import onnxruntime\n" + INSTALL + IS_OURS)
    assert (status, stdout) == (0, "ours\n")
    assert stderr.count("RuntimeWarning: onnxruntime was imported before install()") == 1


@pytest.mark.parametrize("line", ["import onnxruntime.quantization", "from onnxruntime import SparseTensor"])
def test_an_import_of_what_is_not_offered_names_it(python, line):
    status, _, stderr = python("program.py", script=HIDE_THE_REAL_ONE + INSTALL + line)
    assert status == 1 and line.split()[-1] in stderr.splitlines()[-1]


def test_the_real_package_s_tools_stay_importable_and_run_their_models_here(python, tmp_path):
    x, weights = np.ones((1, 4), np.float32), np.eye(4, dtype=np.float32)
    model = build([node("MatMul", "x w")], {"x": x}, {"w": weights})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 4]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    script = """
        import numpy as np, onnxruntime
        from onnxruntime import quantization
        from onnxruntime.transformers.fusion_options import FusionOptions
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits
        feeds = {"x": np.full((1, 4), 2, np.float32)}
        class Reader(quantization.CalibrationDataReader):
            rest = [None, feeds]
            def get_next(self):
                return self.rest.pop()
        quantization.quantize_static("model.onnx", "small.onnx", Reader())
        print(onnxruntime.__name__, onnxruntime.InferenceSession("small.onnx").run(None, feeds)[0].round(3))
    """
    assert python(*EXEC, "program.py", script=script)[:2] == (0, "tilewright.onnxruntime [[2. 2. 2. 2.]]\n")


def test_a_tool_that_asks_for_an_optimised_file_gets_the_real_one(python, tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_FALLBACK")
    nodes = [node("Neg", "c", "folded"), node("Identity", "x", "kept"), node("Add", "kept folded")]
    model = build(nodes, {"x": np.ones(4, np.float32)}, {"c": np.ones(4, np.float32)})
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    script = """
        import onnx
        from onnxruntime.transformers.optimizer import optimize_by_onnxruntime
        path = optimize_by_onnxruntime("model.onnx", opt_level=1, disabled_optimizers=["EliminateIdentity"])
        print(*(node.op_type for node in onnx.load(path).graph.node))
    """
    status, stdout, stderr = python(*EXEC, "program.py", script=script)
    assert (status, stdout, stderr.count("FallbackWarning")) == (0, "Identity Add\n", 1)


@pytest.mark.parametrize(
    ("start", "before"),
    [(EXEC, ""), ((), "import onnxruntime\n" + INSTALL), ((), HIDE_THE_REAL_ONE + INSTALL)],
    ids=["exec", "late install", "alone"],
)
def test_the_fallback_finds_the_real_package_whose_name_is_taken(python, tmp_path, monkeypatch, start, before):
    monkeypatch.delenv("TILEWRIGHT_FALLBACK")
    model = build([node("StringConcat", "x x")], {"x": np.array(["a"], object)}, opset=20)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    script = "import onnxruntime; print(onnxruntime.InferenceSession('model.onnx').run(None, {'x': ['a']})[0])"
    status, stdout, stderr = python(*start, "program.py", script=before + script + IS_OURS)
    if before.startswith(HIDE_THE_REAL_ONE):
        assert status == 1 and "With the onnxruntime package installed" in stderr
    else:
        assert (status, stdout, stderr.count("FallbackWarning")) == (0, "['aa']\nours\n", 1)


def test_exec_gives_the_version_before_the_import(python):
    script = "import importlib.metadata as m, sys; d = m.distribution('onnxruntime'); print(d.version, d.files)"
    assert python(*EXEC, "program.py", script=script) == (0, f"{VERSION} None\n", "")


def test_exec_hands_on_its_precision(python):
    script = "import os; print(os.environ['TILEWRIGHT_PRECISION'])"
    assert python(*EXEC, "--precision", "fast", "program.py", script=script) == (0, "fast\n", "")


def test_exec_gives_the_program_the_stand_in(python):
    assert python(*EXEC, "program.py", script=IS_OURS) == (0, "ours\n", "")


@pytest.mark.parametrize("start", [["program.py"], ["-m", "program"]], ids=["script", "module"])
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(7)", 7), ("open('absent')", 1)])
def test_exec_runs_a_program_as_python_does(python, start, ending, status):
    script = f"import sys, __main__\nprint(__name__, __main__.__file__, sys.argv, sys.path[0], input())\n{ending}"
    words = [*start, "--help", "-m", "a b", "--", "--threads=1"]
    outcome = python(*EXEC, *words, script=script)
    assert outcome == python(*words, script=script)
    assert outcome[0] == status and outcome[1].startswith("__main__ ")


def test_exec_reaches_child_processes(python):
    script = """
        import multiprocessing
        def engine():
            import onnxruntime
            return onnxruntime.__name__
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(engine))
    """
    assert python(*EXEC, "program.py", script=script) == (0, "tilewright.onnxruntime\n", "")


def test_exec_leaves_a_python_without_tilewright_its_own_module(python, tmp_path, monkeypatch):
    venv.create(tmp_path / "other")
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "onnxruntime.py").write_text("owner = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "library"))
    other = tmp_path / "other" / ("Scripts" if os.name == "nt" else "bin") / "python"
    script = "import subprocess, sys; subprocess.run([sys.argv[1], '-c', 'import onnxruntime as o; print(o.owner)'])"
    assert python(*EXEC, "program.py", other, script=script) == (0, "theirs\n", "")


@pytest.mark.skipif(os.name == "nt", reason="the command is a shell script")
@pytest.mark.parametrize("name", ["tool", "commands/tool"])
def test_exec_runs_a_command(python, tmp_path, monkeypatch, name):
    for folder in ("commands", "tool"):  # A project's folder often has its command's name.
        (tmp_path / folder).mkdir()
    (tmp_path / "commands" / "tool").write_text(f'#!/bin/sh\nexec "{sys.executable}" program.py "$@"\n')
    (tmp_path / "commands" / "tool").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "commands"), os.pathsep)
    script = "import onnxruntime, sys; print(onnxruntime.__name__, sys.argv[1:]); sys.exit(3)"
    assert python(*EXEC, name, "--help", script=script) == (3, "tilewright.onnxruntime ['--help']\n", "")


def test_exec_names_a_missing_script(python):
    status, _, stderr = python(*EXEC, "absent.py")
    assert status == 1 and stderr.startswith("Error: absent.py: there is no such file.")
