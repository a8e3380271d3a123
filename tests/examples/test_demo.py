"""The demo, run as `make demo` runs it, with the hub and without."""

import os
import re
import subprocess
import sys
from pathlib import Path

from examples.demo import COFFEE, REPOSITORY


def run_module(*arguments, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)


def run_demo(folder, *arguments, **environment):
    return run_module("examples.demo", "--folder", folder, "--seconds", 0, *arguments, **environment)


def test_the_demo_says_espresso_and_leaves_files_that_the_command_can_run(pretrained, tmp_path):
    pretrained(REPOSITORY)
    demo = run_demo(tmp_path)
    assert demo.returncode == 0, demo.stderr
    verdict = demo.stdout.splitlines()[1]
    assert verdict.endswith("espresso (class 967)")
    assert float(verdict.split()[0]) > 0.98
    assert re.search(r"^ONNX Runtime .* f32 +[\d.]+", demo.stdout, re.MULTILINE)

    options = ["--size", 224, "--normalize", "imagenet", "--labels", tmp_path / "labels.txt"]
    command = run_module("tilewright", "run", tmp_path / "resnet18.onnx", COFFEE, *options)
    assert command.stdout.splitlines()[1] == verdict


def test_without_the_hub_the_demo_says_so_and_still_compares(tmp_path):
    demo = run_demo(tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert demo.returncode == 0, demo.stderr
    assert "Cannot fetch" in demo.stdout
    assert "seeded weights" in demo.stdout
    assert "(class " not in demo.stdout
    assert re.search(r"^ONNX Runtime .* f32 +[\d.]+", demo.stdout, re.MULTILINE)


def test_a_missing_photo_is_named(tmp_path):
    demo = run_demo(tmp_path, "absent.jpg")
    assert demo.returncode == 1
    assert demo.stderr.startswith("Error: absent.jpg: ")
