"""Exported C libraries against ONNX Runtime's C library: size, start, memory and a call. It needs Linux and cc."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import onnx
import onnxruntime
import typer

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from benchmarks.startup import model_and_inputs
from tilewright.cli.files.inputs import Feeds
from zoo import quantising, real_models
from zoo.c_library import CLibrary, Tensor
from zoo.network import Network
from zoo.tables import Table

NAMES = ["resnet18", "detector", "mobilenet_v2_int8", "minilm", "silero", "tiny"]
_ONNX_RUNTIME = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so*"), None)
_TURNS = 40
_TIMED_SECONDS = 0.15


class Case(NamedTuple):
    source: bytes
    inputs: Feeds
    shapes: tuple[str, ...] = ()
    """The ranges to export it for. Without any, the inputs are its sample."""


class Figures(NamedTuple):
    start_seconds: float
    megabytes: float
    call_seconds: float


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(NAMES)}.  [default: all]")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="How many processes of each kind to time.")] = 5,
    folder: Annotated[Path | None, typer.Option(help="Keep the exported libraries here, and reuse them.")] = None,
) -> Report:
    """Print each median beside ONNX Runtime's. A library whose bits are not those of tw.load is an error."""
    refuse_unknown(names, NAMES)
    assert _ONNX_RUNTIME is not None, "this onnxruntime has no C library for Linux"
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in names or NAMES:
            rows.append([name, *measure(case_of(name), (folder or Path(temporary)).absolute() / name, threads, rounds)])
    yield f"Threads: {threads}. ONNX Runtime's library is {_ONNX_RUNTIME.stat().st_size / 1e6:.1f} MB."
    header = ["Model", "Object (MB)", "First result (ms)", "Peak memory (MB)", "A call (µs)", "A call over tw.load's"]
    yield Table(header, rows, "export")


def case_of(name: str) -> Case:
    if name == "minilm":
        source, feeds = real_models.minilm()
        return Case(source, feeds, tuple(f"{each}=1,8:256" for each in feeds))
    if name == "tiny":
        net = Network((1, 16))
        return Case(net.serialize(net.op("Relu", net.INPUT)), {net.INPUT: np.ones(net.shape, np.float32)})
    source, feeds = model_and_inputs(name.removesuffix("_int8"))
    if name == "detector":
        return Case(with_open_sides(source), feeds, ("1,3,320:1280,320:1280",))
    return Case(quantising.static(source, [feeds]) if name.endswith("_int8") else source, feeds)


def with_open_sides(source: bytes) -> bytes:
    """The detector for any image. Its table of anchors suits one size, so every box gets the same anchor."""
    model = onnx.load_from_string(source)
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width")):
        dim.dim_param = name
    anchors = next(each for each in model.graph.initializer if len(each.dims) == 3 and each.dims[1] == 2)
    anchors.CopyFrom(onnx.numpy_helper.from_array(np.ones((1, 2, 1), np.float32), anchors.name))
    return bytes(model.SerializeToString())


def measure(case: Case, folder: Path, threads: int, rounds: int) -> list[str]:
    model = tw.load(case.source, threads=threads)
    inputs = [np.array(case.inputs[info.name], order="C") for info in model.inputs]
    if not (folder / "peer").exists():
        build(case, inputs, folder)
    ratio, seconds = ratio_to_python(model, inputs, folder, threads)
    names = [info.name for info in (*model.inputs, *model.outputs)]
    arguments = [str(threads), str(int(_TIMED_SECONDS / seconds) + 1), *names]
    commands = (["./exported", "net.weights", *arguments], ["./peer", "model.onnx", *arguments])
    # The first round only brings the files into memory.
    figures = np.median([[figures_of(command, folder) for command in commands] for _ in range(rounds + 1)][1:], axis=0)
    pairs = figures.T * [[1e3], [1], [1e6]]
    cells = [" / ".join(f"{value:,.{0 if value >= 10 else 2}f}" for value in pair) for pair in pairs]
    return [f"{(folder / 'net.o').stat().st_size / 1e6:.2f}", *cells, f"{ratio:.2f}"]


def build(case: Case, inputs: list[np.ndarray], folder: Path) -> None:
    """Export the model for every target, and build a program for each engine."""
    assert _ONNX_RUNTIME is not None
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(case.source)
    np.savez(folder / "sample.npz", allow_pickle=False, **case.inputs)
    with (folder / "inputs").open("wb") as file:
        for x in inputs:
            tensor = Tensor.of(x)
            tensor.data = x.nbytes
            file.write(bytes(tensor) + x.tobytes())
    (folder / "libonnxruntime.so.1").unlink(missing_ok=True)
    (folder / "libonnxruntime.so.1").symlink_to(_ONNX_RUNTIME)
    sizes = [f"--shape={shape}" for shape in case.shapes] or ["sample.npz"]
    compiler = ["cc", "-O2", "-I.", str(Path(__file__).absolute().with_suffix(".c"))]
    for command in (
        [sys.executable, "-m", "tilewright", "export", "model.onnx", *sizes],
        [*compiler, "net.o", "-pthread", "-lm", "-o", "exported"],
        [*compiler, "-DONNX_RUNTIME", "libonnxruntime.so.1", f"-Wl,-rpath,{folder}", "-o", "peer"],
    ):
        subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)


def ratio_to_python(model: tw.Model, inputs: list[np.ndarray], folder: Path, threads: int) -> tuple[float, float]:
    """The library's time over `tw.load`'s, in turns within this process, and the library's seconds."""
    library = CLibrary(folder, len(model.outputs))
    opened = library.open(threads)
    expected = model.run({info.name: x for info, x in zip(model.inputs, inputs)})
    if [x.tobytes() for x in library.run(opened, inputs)] != [x.tobytes() for x in expected.values()]:
        raise SystemExit(f"{folder.name}: the library's result has other bits than tw.load's.")
    tensors = (Tensor * len(inputs))(*map(Tensor.of, inputs))
    outputs = library.outputs_type()

    def call_library() -> None:
        library.functions.net_run(opened, tensors, outputs)
        library.functions.net_free(outputs)

    times = np.empty((_TURNS, 2))
    for turn in times:
        for side, call in enumerate((call_library, lambda: model(*inputs))):
            # The other side's workers spin for a while, and this side's have fallen asleep.
            warm_until = time.perf_counter() + 0.003
            while time.perf_counter() < warm_until:
                call()
            start = time.perf_counter()
            call()
            turn[side] = time.perf_counter() - start
    library.close(opened)
    return statistics.median(times[:, 0] / times[:, 1]), statistics.median(times[:, 0])


def figures_of(command: list[str], folder: Path) -> Figures:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        child.stdout.readline()
        seconds = time.perf_counter() - start
        words = child.stdout.read().split()
    if child.returncode:
        raise SystemExit(f"{folder.name}: {command[0]} failed with status {child.returncode}.")
    return Figures(seconds, int(words[0]) * 1024 / 1e6, float(words[1]))


if __name__ == "__main__":
    run(main)
