"""Time the Kokoro-82M speech model against ONNX Runtime on sentences of new lengths, and compare the results.

Its vocoder reads the phases of a spectrum that is mostly rounding noise, so no two engines give the same waveform. The
tensors before those phases are compared, then the vocoder on ONNX Runtime's phases, and then the sound's spectrum.
"""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import typer

import tilewright as tw
from benchmarks.report import Report, run
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import PAUSE_SECONDS
from zoo.shipped import MissingModelError, model_path
from zoo.tables import Table

_GENERATOR = "/decoder/decoder/generator"
PHASES = f"{_GENERATOR}/Concat_3_output_0"
INNER_TENSORS = {
    "Durations": "/encoder/Round_output_0",
    "Pitch": "/encoder/F0_proj/Conv_output_0",
    "Energy": "/encoder/N_proj/Conv_output_0",
    "The vocoder's first layer": f"{_GENERATOR}/ups.0/ConvTranspose_output_0",
}
_FRAME = 1024
_BANDS = 32


def sentence(phonemes: int) -> dict[str, np.ndarray]:
    """Random letters, in a random voice."""
    random = np.random.default_rng(phonemes)
    return {
        "input_ids": np.array([[0, *random.integers(43, 69, phonemes), 0]]),
        "style": np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10,
        "speed": np.ones(1, np.float32),
    }


def session_of(source: Path | bytes, threads: int, optimised: bool = True) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options)


def time_new_lengths(path: Path, lengths: list[int], threads: int) -> Table:
    """Each engine first speaks one sentence that is not timed, and then each length once."""
    model = tw.load(path, threads=threads)
    session = session_of(path, threads)
    engines = (model.run, lambda feeds: session.run(None, feeds))
    for engine in engines:
        engine(sentence(max(lengths) + 1))
    seconds = np.zeros((len(lengths), 2))
    for row, length in enumerate(lengths):
        for column, engine in enumerate(engines):
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            engine(sentence(length))
            seconds[row, column] = time.perf_counter() - started
    named = [*zip(map(str, lengths), seconds), ("All", seconds.sum(axis=0))]
    rows = [[name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}"] for name, (ours, theirs) in named]
    return Table(["Phonemes", "Tilewright (s)", "ONNX Runtime (s)", "Ratio"], rows, "kokoro")


def decibels_apart(first: np.ndarray, second: np.ndarray) -> float:
    """The mean difference of two sounds' levels, over their frames and frequency bands."""
    levels = []
    for sound in (first, second):
        frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), _FRAME)[:: _FRAME // 4]
        power = np.abs(np.fft.rfft(frames * np.hanning(_FRAME))[:, 1:]) ** 2
        levels.append(10 * np.log10(power.reshape(len(frames), _BANDS, -1).sum(axis=2) + 1e-6))
    return float(np.abs(levels[0] - levels[1]).mean())


def compare(path: Path, phonemes: int, threads: int) -> tuple[Table, bool]:
    """The table of differences, and whether they are acceptable."""
    source = onnx.load(path)
    feeds = sentence(phonemes)
    source.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, [PHASES, *INNER_TENSORS.values()]))
    names = [value.name for value in source.graph.output]
    theirs = dict(zip(names, session_of(source.SerializeToString(), threads).run(names, feeds)))
    (unoptimised,) = session_of(path, threads, optimised=False).run(None, feeds)
    ours = tw.load(path, threads=threads, outputs=names).run(feeds)
    pairs = {title: (ours[name], theirs[name]) for title, name in INNER_TENSORS.items()}

    source.graph.node.remove(next(node for node in source.graph.node if PHASES in node.output))
    source.graph.input.append(onnx.helper.make_tensor_value_info(PHASES, onnx.TensorProto.FLOAT, None))
    vocoded = tw.load(source.SerializeToString(), threads=threads).run(feeds | {PHASES: theirs[PHASES]})
    pairs["The waveform from the same phases"] = vocoded["waveform"], theirs["waveform"]

    differences = {title: largest_difference([mine], [other]).relative for title, (mine, other) in pairs.items()}
    spectrum, their_own = (decibels_apart(sound, theirs["waveform"]) for sound in (ours["waveform"], unoptimised))
    rows = [[title, f"{difference:.0e}"] for title, difference in differences.items()]
    rows += [
        ["The spectrum", f"{spectrum:.2f} dB"],
        ["ONNX Runtime's own spectrum, unoptimised", f"{their_own:.2f} dB"],
    ]
    # The accuracy promise allows 4 times ONNX Runtime's own error.
    is_acceptable = max(differences.values()) <= TOLERANCE and spectrum <= 4 * their_own
    return Table(["Compared with ONNX Runtime", "Difference"], rows), is_acceptable


def main(
    lengths: Annotated[list[int] | None, typer.Argument(help="Phonemes.  [default: 41 33 57 36 49]")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 1,
) -> Report:
    """Print the tables. The exit status is 1 if the results differ by too much."""
    try:
        path = model_path("kokoro")
        lengths = lengths or [41, 33, 57, 36, 49]
    except MissingModelError as error:
        raise SystemExit(str(error)) from None
    accuracy, is_acceptable = compare(path, min(lengths), threads)
    yield f"Threads: {threads}"
    yield accuracy
    yield time_new_lengths(path, lengths, threads)
    if not is_acceptable:
        raise typer.Exit(1)


if __name__ == "__main__":
    run(main)
