"""Time a new process from its start to its first result, against ONNX Runtime, with a warm and an empty cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import describe_machine, markdown_table
from benchmarks.suite import MODELS, build
from tilewright.cli.accuracy import TOLERANCE, largest_difference

# A child says when it has its result, so that saving the result and shutting down stay out of the time.
CHILD = """
import sys
import numpy as np
folder, threads = sys.argv[1], int(sys.argv[2])
path, x = folder + "/model.onnx", np.load(folder + "/input.npy")
{}
print("ready", flush=True)
np.save(folder + "/output.npy", y)
"""
ONNX_RUNTIME = CHILD.format("""
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
(y,) = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, {"x": x})
""")
TILEWRIGHT = CHILD.format("""
import tilewright as tw
y = tw.load(path, threads=threads)(x)
""")


def main(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(MODELS)}.")] = "resnet50",
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="How many processes of each kind to time.")] = 5,
) -> None:
    """Print each median time, and its multiple of ONNX Runtime's."""
    if name not in MODELS:
        raise typer.BadParameter(f"the suite has no {name}. It has {', '.join(MODELS)}.")
    source, x = build(name)
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "model.onnx").write_bytes(source)
        np.save(folder / "input.npy", x)
        # Not timed: these bring both engines' files into memory, and fill the warm cache.
        _, reference = first_result(ONNX_RUNTIME, folder, threads, "warm")
        first_result(TILEWRIGHT, folder, threads, "warm")
        for number in range(rounds):
            for title, program, cache in (
                ("ONNX Runtime", ONNX_RUNTIME, "warm"),
                ("Tilewright, warm kernel cache", TILEWRIGHT, "warm"),
                ("Tilewright, empty kernel cache", TILEWRIGHT, f"empty{number}"),
            ):
                seconds, output = first_result(program, folder, threads, cache)
                if largest_difference([output], [reference]).relative > TOLERANCE:
                    raise SystemExit(f"{title}: the result differs from ONNX Runtime's by over {TOLERANCE:.0e}.")
                times.setdefault(title, []).append(seconds)
    medians = {title: statistics.median(samples) for title, samples in times.items()}
    rows = [[title, f"{median:.2f}", f"{median / medians['ONNX Runtime']:.2f}"] for title, median in medians.items()]
    print(f"{describe_machine()}, threads: {threads}\n")
    print(markdown_table([name, "First result (s)", "Multiple of ONNX Runtime's"], rows))


def first_result(program: str, folder: Path, threads: int, cache: str) -> tuple[float, np.ndarray]:
    environment = os.environ | {"TILEWRIGHT_CACHE": str(folder / cache), "ORT_DISABLE_TELEMETRY": "1"}
    # An installed package comes with its bytecode, and a checkout needs leave to write it.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", program, str(folder), str(threads)]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        child.stdout.readline()
        seconds = time.perf_counter() - start
    if child.returncode:
        raise SystemExit(f"The timed process failed with status {child.returncode}.")
    return seconds, np.load(folder / "output.npy")


if __name__ == "__main__":
    typer.run(main)
