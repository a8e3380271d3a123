"""The manual's tables and charts show the recorded results, and a benchmark records them. No test looks at a time."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from scripts.write_measurements import DOCS, FILES, page
from zoo.tables import RESULTS, Result

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", FILES)
def test_each_generated_file_is_current(name):
    assert (DOCS / name).read_text("utf-8") == FILES[name](), "Run python -m scripts.write_measurements"


def test_every_result_is_on_the_page_and_each_cpu_is_named_once():
    names = {path.stem for path in RESULTS.glob("*.json")}
    sections = tomllib.loads((RESULTS / "sections.toml").read_text("utf-8"))
    assert names == set(sections)
    cpus = {Result.load(name).cpu for name in names if not sections[name].get("is_modelled")}
    assert {page().count(cpu) for cpu in cpus} == {1}


def test_a_recorded_run_reaches_the_page(tmp_path):
    for folder in ("benchmarks", "examples", "zoo"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    results = tmp_path / "benchmarks" / "results"

    def run(*arguments):
        command = [sys.executable, "-m", "benchmarks.operators", "top_k", "--seconds", "0", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)

    run()
    assert page(results) == page()
    printed = run("--record")
    result = Result.load("operators", results)
    assert len(result.table.rows) == 1 and str(result.table) in printed
    assert f'{result.table}\n\n`make bench NAME=operators ARGS="top_k --seconds 0"`, on ' in page(results)
    assert f"| {result.cpu} |" in page(results)


@pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")
@pytest.mark.parametrize("name", ["", "nothing"])
def test_make_lists_every_benchmark_for_a_wrong_name(name):
    done = subprocess.run(["make", "bench", f"NAME={name}"], cwd=ROOT, capture_output=True, text=True)
    names = sorted(path.stem for path in ROOT.glob("benchmarks/*.py") if "run(main)\n" in path.read_text("utf-8"))
    assert done.returncode and f"one of: {' '.join(names)}." in done.stderr
