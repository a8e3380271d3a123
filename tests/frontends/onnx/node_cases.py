"""ONNX's node tests, and the list of those that are refused. Run this module to rewrite the list."""

import warnings
from pathlib import Path

import onnx
from onnx.backend.test.case.node import collect_testcases

import tilewright as tw

REFUSED_LIST = Path(__file__).with_name("refused_cases.txt")
REWRITE = "python -m tests.frontends.onnx.node_cases"

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = collect_testcases(None)


def listed_as_refused():
    return {line for line in REFUSED_LIST.read_text().splitlines() if not line.startswith("#")}


def is_refused(case):
    try:
        tw.load(case.model.SerializeToString())
    except tw.UnsupportedError:
        return True
    return False


def main():
    before, now = listed_as_refused(), {case.name for case in CASES if is_refused(case)}
    header = f"# The node tests of onnx {onnx.__version__} that are refused at load. Rewrite it with: {REWRITE}"
    REFUSED_LIST.write_text("\n".join([header, *sorted(now)]) + "\n")
    print(f"{len(now)} of {len(CASES)} cases are refused, and {len(before - now)} have left the list.")
    for name in sorted(now - before):
        print(f"Newly refused: {name}")


if __name__ == "__main__":
    main()
