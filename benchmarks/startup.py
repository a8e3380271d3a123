"""Time a new process from its start to its first result, against ONNX Runtime: from a .tw file, and from ONNX."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import time_in_turns
from zoo.detector import build_detector
from zoo.shipped import model_path
from zoo.suite import MODELS, build
from zoo.tables import Table

NAMES = [*MODELS, "detector", "silero"]
WORKERS = 4
# A child says when it has its result, so that saving the result and shutting down stay out of the time.
CHILD = """
import os, sys
import numpy as np
folder, path, threads = sys.argv[1], sys.argv[1] + "/" + sys.argv[2], int(sys.argv[3])
inputs = {{name[:-4]: np.load(f"{{folder}}/inputs/{{name}}") for name in os.listdir(folder + "/inputs")}}
{}
print("ready", flush=True)
sys.stdin.read()
np.save(folder + "/output.npy", y)
"""
ONNX_RUNTIME = CHILD.format("""
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
y = session.run(None, inputs)[0]
""")
TILEWRIGHT = CHILD.format("""
import tilewright as tw
model = tw.load(path, threads=threads)
y = model.run(inputs)[model.outputs[0].name]
""")


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(NAMES)}.  [default: resnet50]")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="How many processes of each kind to time.")] = 5,
    serving: Annotated[bool, typer.Option(help="Also measure steady runs, and on Linux workers' memory.")] = False,
) -> Report:
    """Print each median time, and its multiple of ONNX Runtime's."""
    refuse_unknown(names, NAMES)
    header = ["Start"]
    starts = dict[str, list[str]]()
    served = dict[str, list[str]]()
    for name in (names := names or ["resnet50"]):
        source, inputs = model_and_inputs(name)
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            (folder / "model.onnx").write_bytes(source)
            (folder / "inputs").mkdir()
            for input_name, x in inputs.items():
                np.save(folder / "inputs" / input_name, x)
            tw.load(source, threads=threads).save(folder / "model.tw", inputs)
            medians = time_starts(folder, threads, rounds)
            header += [f"{name} (s)", "Multiple"]
            for title, seconds in medians.items():
                starts.setdefault(title, [title]).extend([f"{seconds:.2f}", f"{seconds / medians['ONNX Runtime']:.2f}"])
            if serving:
                for title, figure in serving_figures(folder, inputs, threads).items():
                    served.setdefault(title, [title]).append(figure)
    yield f"Threads: {threads}"
    yield Table(header, list(starts.values()), "startup")
    if serving:
        yield Table(["From a .tw file", *names], list(served.values()), "serving")


def model_and_inputs(name: str) -> tuple[bytes, dict[str, np.ndarray]]:
    if name == "silero":  # Its package is in the extra `apps`.
        sound = np.random.default_rng(0).uniform(-0.1, 0.1, (1, 576)).astype(np.float32)
        inputs = {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
        return model_path(name).read_bytes(), inputs
    source, x = build_detector() if name == "detector" else build(name)
    return source, {"x": x}


def serving_figures(folder: Path, inputs: dict[str, np.ndarray], threads: int) -> dict[str, str]:
    compiled, plain = ((folder / name).stat().st_size / 1e6 for name in ("model.tw", "model.onnx"))
    ours = workers_megabytes(TILEWRIGHT, folder, "model.tw")
    theirs = workers_megabytes(ONNX_RUNTIME, folder, "model.onnx")
    return {
        "Its size (MB)": f"{compiled:.0f}",
        "The ONNX file's size (MB)": f"{plain:.0f}",
        "A steady run, as a multiple of one from the ONNX file": f"{steady_ratio(folder, inputs, threads):.2f}",
        f"Memory of {WORKERS} workers (MB)": f"{ours:.0f}",
        f"Memory of {WORKERS} workers on ONNX Runtime (MB)": f"{theirs:.0f}",
    }


def time_starts(folder: Path, threads: int, rounds: int) -> dict[str, float]:
    # Not timed: these bring both engines' files into memory, fill the warm cache, and make the .tw file's shared copy.
    _, reference = first_result(ONNX_RUNTIME, folder, "model.onnx", threads, "warm")
    _, from_onnx = first_result(TILEWRIGHT, folder, "model.onnx", threads, "warm")
    first_result(TILEWRIGHT, folder, "model.tw", threads, "warm")
    if largest_difference([from_onnx], [reference]).relative > TOLERANCE:
        raise SystemExit(f"The result differs from ONNX Runtime's by over {TOLERANCE:.0e}.")
    times: dict[str, list[float]] = {}
    for number in range(rounds):
        for title, program, file, cache in (
            ("Tilewright, .tw file, empty cache", TILEWRIGHT, "model.tw", f"unused{number}"),
            ("ONNX Runtime", ONNX_RUNTIME, "model.onnx", "warm"),
            ("Tilewright, ONNX file, second start", TILEWRIGHT, "model.onnx", "warm"),
            ("Tilewright, ONNX file, empty cache", TILEWRIGHT, "model.onnx", f"empty{number}"),
        ):
            seconds, output = first_result(program, folder, file, threads, cache)
            if program is TILEWRIGHT and output.tobytes() != from_onnx.tobytes():
                raise SystemExit(f"{title}: the result has other bits than in the first run.")
            times.setdefault(title, []).append(seconds)
    return {title: statistics.median(samples) for title, samples in times.items()}


def first_result(program: str, folder: Path, file: str, threads: int, cache: str) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    with child_with_result(program, folder, file, threads, cache):
        seconds = time.perf_counter() - start
    return seconds, np.load(folder / "output.npy")


def steady_ratio(folder: Path, inputs: dict[str, np.ndarray], threads: int) -> float:
    models = [tw.load(folder / name, threads=threads) for name in ("model.tw", "model.onnx")]
    compiled, plain = time_in_turns([partial(model.run, inputs) for model in models], 2)
    return compiled / plain


def workers_megabytes(program: str, folder: Path, file: str) -> float:
    """The sum of the workers' proportional set sizes, in which a shared page counts once."""
    with ExitStack() as stack:
        workers = [stack.enter_context(child_with_result(program, folder, file, 1, "warm")) for _ in range(WORKERS)]
        reports = [Path(f"/proc/{worker.pid}/smaps_rollup").read_text() for worker in workers]
    return sum(int(report.split("\nPss:")[1].split()[0]) for report in reports) * 1024 / 1e6


@contextmanager
def child_with_result(program: str, folder: Path, file: str, threads: int, cache: str) -> Iterator[subprocess.Popen]:
    environment = os.environ | {"TILEWRIGHT_CACHE": str(folder / cache), "ORT_DISABLE_TELEMETRY": "1"}
    # An installed package comes with its bytecode, and a checkout needs leave to write it.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", program, str(folder), file, str(threads)]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        child.stdout.readline()
        yield child
    if child.returncode:
        raise SystemExit(f"The timed process failed with status {child.returncode}.")


if __name__ == "__main__":
    run(main)
