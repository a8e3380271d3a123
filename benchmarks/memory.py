"""Measure a process's steady resident memory as it serves each of ten models, against ONNX Runtime's."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import Report, refuse_unknown, run
from zoo import deployed, suite
from zoo.tables import Table

MODELS = [*suite.MODELS, "whisper_tiny_encoder", "dinov2_small"]
CHILD = """
import sys
import numpy as np
folder, threads = sys.argv[1], int(sys.argv[2])
path, feeds = folder + "/model.onnx", dict(np.load(folder + "/inputs.npz"))
{}
for _ in range(4):
    run(feeds)
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(status["VmRSS"].split()[0], status["VmHWM"].split()[0])
"""
ONNX_RUNTIME = CHILD.format("""
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
run = lambda feeds: session.run(None, feeds)
""")
TILEWRIGHT = CHILD.format("""
import tilewright as tw
run = tw.load(path, threads=threads).run
""")


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(MODELS)}.")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 2,
) -> Report:
    """Print the resident megabytes of a whole process after four runs, and its peak. It needs Linux."""
    refuse_unknown(names, MODELS)
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in names or MODELS:
            source, x = suite.build(name) if name in suite.MODELS else deployed.build(name)
            (theirs, their_peak), (ours, our_peak) = measure(source, {"x": x}, folder, threads)
            sizes = [f"{size:.0f}" for size in (len(source) / 1e6, theirs, ours, their_peak, our_peak)]
            rows.append([name, *sizes[:3], f"{ours / theirs:.2f}", *sizes[3:]])
    yield f"Threads: {threads}"
    header = [
        "Model",
        "File (MB)",
        "ONNX Runtime (MB)",
        "Tilewright (MB)",
        "Multiple",
        "ONNX Runtime's peak",
        "Our peak",
    ]
    yield Table(header, rows, "memory")


def measure(source: bytes, feeds: dict[str, np.ndarray], folder: Path, threads: int) -> list[list[float]]:
    """The steady and the peak megabytes of ONNX Runtime, and then ours."""
    (folder / "model.onnx").write_bytes(source)
    np.savez(folder / "inputs.npz", **feeds)
    megabytes(TILEWRIGHT, folder, threads)  # This fills the kernel cache.
    return [megabytes(program, folder, threads) for program in (ONNX_RUNTIME, TILEWRIGHT)]


def megabytes(program: str, folder: Path, threads: int) -> list[float]:
    command = [sys.executable, "-c", program, str(folder), str(threads)]
    # With the cache of compiled models off, the process plans the model as in a first start, which takes more memory.
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "TILEWRIGHT_MODEL_CACHE": "0"}
    output = subprocess.check_output(command, env=environment)
    return [int(kibibytes) * 1024 / 1e6 for kibibytes in output.split()]


if __name__ == "__main__":
    run(main)
