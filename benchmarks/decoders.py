"""Time whisper-tiny's decoder, its parts and a whole transcription, and weigh a 4-bit model, against ONNX Runtime."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import onnxruntime
import typer

import tilewright as tw
from benchmarks import memory
from benchmarks.report import Report, refuse_unknown, run
from examples.transcribe import SAMPLE_RATE, Run, Transcriber, model_paths, spectrograms
from tilewright.cli.measuring.accuracy import QUANTISED_TOLERANCE, TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import time_in_turns
from zoo import decoders, real_models
from zoo.tables import Table

PARTS = ("steps", "ops", "transcription", "memory")
_TYPES = {"float32": False, "int8": True}
_CACHES = {"growing": decoders.growing_step, "static": decoders.static_step}
# Each has its workload, and whether ONNX Runtime rounds activations to 8 bits.
STEPS = {
    f"Step, {cache} cache, {name}, {beams} beam{'s' * (beams > 1)}": (partial(make, beams, int8), int8)
    for cache, make in _CACHES.items()
    for name, int8 in _TYPES.items()
    for beams in (1, 5)
}
OPS = {
    "One query, 6 heads, 1,500 keys": (partial(decoders.one_query, 6, 6, 1500, 64), False),
    "One query, 16 heads, 100 keys": (partial(decoders.one_query, 16, 16, 100, 64), False),
    "One query, 32 heads sharing 8, 2,000 keys": (partial(decoders.one_query, 32, 8, 2000, 128), False),
    "4-bit, 1,024 × 1,024": (partial(decoders.four_bit_product, 1024, 1024, 0), False),
    "4-bit, 1,024 × 1,024, accuracy level 4": (partial(decoders.four_bit_product, 1024, 1024, 4), True),
    "4-bit, 4,096 × 11,008, accuracy level 4": (partial(decoders.four_bit_product, 4096, 11008, 4), True),
}
_QUANTISED_OPS = {"products": ("MatMul",), "products and embeddings": ("MatMul", "Gather")}


def on_onnx_runtime(source: Path | bytes, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds)))


def step_calls(workloads: dict, threads: int) -> Iterator[tuple[str, list[Callable[[], object]]]]:
    """The calls of both engines for each workload, whose results are checked."""
    for name, (make, is_rounded) in workloads.items():
        source, feeds = make()
        calls = [
            partial(engine, feeds)
            for engine in (tw.load(source, threads=threads).run, on_onnx_runtime(source, threads))
        ]
        difference = largest_difference(*(list(call().values()) for call in calls)).relative
        if difference > (QUANTISED_TOLERANCE if is_rounded else TOLERANCE):
            raise SystemExit(f"{name}: the results differ from ONNX Runtime's by {difference:.1e}.")
        yield name, calls


def transcription_calls(threads: int) -> Iterator[tuple[str, list[Callable[[], object]]]]:
    """The encoder and all the steps, for a spoken passage. Rounding to 8 bits may change a token."""
    (spectrogram,) = spectrograms(real_models.speech(SAMPLE_RATE))
    for name, int8 in _TYPES.items():
        paths = model_paths(int8)
        ours = Transcriber(*(tw.load(path, threads=threads).run for path in paths))
        theirs = Transcriber(*(on_onnx_runtime(path, threads) for path in paths))
        tokens = ours.tokens(spectrogram)
        are_same = tokens == theirs.tokens(spectrogram)
        if not are_same and not int8:
            raise SystemExit("The tokens differ from ONNX Runtime's.")
        title = f"Transcription, {name}, {len(tokens)} tokens{'' if are_same else ', not all the same'}"
        yield title, [partial(each.tokens, spectrogram) for each in (ours, theirs)]


def memory_table(threads: int) -> Table:
    source, feeds = real_models.minilm()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, op_types in _QUANTISED_OPS.items():
            theirs, ours = memory.measure(decoders.four_bit(source, op_types), feeds, Path(folder), threads)
            rows.append(
                [f"all-MiniLM-L6-v2, 4-bit {name}", f"{theirs[0]:.0f}", f"{ours[0]:.0f}", f"{ours[0] / theirs[0]:.2f}"]
            )
    return Table(["Model", "ONNX Runtime (MB)", "Tilewright (MB)", "Multiple"], rows, "narrow_memory")


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}.")] = None,
    threads: Annotated[list[int] | None, typer.Option(min=1, show_default="1 and 2")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="The least time to measure each engine for.")] = 1,
) -> Report:
    refuse_unknown(parts, PARTS)
    parts = parts or list(PARTS)
    threads = threads or [1, 2]
    makers = {
        "steps": partial(step_calls, STEPS),
        "ops": partial(step_calls, OPS),
        "transcription": transcription_calls,
    }
    rows: dict[str, list[str]] = {}
    for count in threads:
        for name, calls in (each for part in parts if part in makers for each in makers[part](count)):
            ours, theirs = time_in_turns(calls, seconds, pauses=count > 1)
            rows.setdefault(name, [name]).extend([f"{ours * 1e3:.3g}", f"{theirs / ours:.2f}"])
    if rows:
        header = [title for count in threads for title in (f"Threads: {count} (ms)", f"Ratio at {count}")]
        yield Table(["Work", *header], list(rows.values()), "decoders")
    if "memory" in parts:
        yield memory_table(max(threads))


if __name__ == "__main__":
    run(main)
