"""Time ops that sample, select and transform against ONNX Runtime: alone, and in a detector."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer
from onnx import helper, numpy_helper

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import time_in_turns
from zoo.detectors import deformable_centernet
from zoo.tables import Table

Case = tuple[bytes, dict[str, np.ndarray]]
"""A model and its inputs."""


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, np.float32)


def one_op(kind: str, inputs: list[np.ndarray], constants: list[Any], outputs: int = 1, **attributes: Any) -> Case:
    """The op reads the inputs, and then the constants."""
    feeds = {f"x{number}": x for number, x in enumerate(inputs)}
    weights = [numpy_helper.from_array(np.asarray(value), f"c{number}") for number, value in enumerate(constants)]
    results = [f"y{number}" for number in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(kind, [*feeds, *(tensor.name for tensor in weights)], results, **attributes)],
        kind,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return model.SerializeToString(), feeds


def boxes(count: int, side: int) -> np.ndarray:
    corners, sizes = uniform(2, count, 2) * side
    return np.concatenate([corners, corners + sizes / 3 + 4], axis=1)


def suppression(passing: float, most: int) -> Case:
    """YOLO's 8,400 boxes and 80 classes. The share `passing` of the scores is above the threshold of 0.001."""
    scores = uniform(1, 80, 8400) * np.float32(0.001 / max(1 - passing, 0.001))
    return one_op("NonMaxSuppression", [boxes(8400, 640)[None], scores], [[most], *np.float32([[0.65], [0.001]])])


CASES: dict[str, Callable[[], Case]] = {
    "nms": partial(suppression, 1, 300),
    "nms_sparse": partial(suppression, 0.01, 300),
    "top_k": lambda: one_op("TopK", [normal(1, 24000)], [[300]], outputs=2),
    "top_k_rows": lambda: one_op("TopK", [normal(256, 1000)], [[5]], outputs=2),
    "grid_sample": lambda: one_op("GridSample", [normal(1, 64, 128, 128), uniform(1, 128, 128, 2) * 2 - 1], []),
    "grid_sample_rgb": lambda: one_op("GridSample", [normal(1, 3, 512, 512), uniform(1, 512, 512, 2) * 2 - 1], []),
    "roi_align": lambda: one_op(
        "RoiAlign", [normal(1, 256, 50, 50), boxes(300, 40), np.zeros(300, int)], [], output_height=7, output_width=7
    ),
    "einsum": lambda: one_op("Einsum", [normal(1, 100, 256), normal(1, 256, 96, 96)], [], equation="bqc,bchw->bqhw"),
    "stft": lambda: one_op("STFT", [normal(1, 480000, 1)], [160, uniform(400)]),
    "dft": lambda: one_op("DFT", [normal(256, 1024, 2)], []),
    "dft_long": lambda: one_op("DFT", [normal(1, 65536, 2)], []),
    "col2im": lambda: one_op(
        "Col2Im", [normal(1, 64 * 9, 56 * 56)], [[112, 112], [3, 3]], strides=[2, 2], pads=[1] * 4
    ),
    "deformable_centernet": lambda: (deformable_centernet(512), {"x": normal(1, 3, 512, 512)}),
}
TITLES = {
    "nms": "`NonMaxSuppression`: 8,400 boxes, 80 classes, all scores pass, 300 kept",
    "nms_sparse": "`NonMaxSuppression`, where 1% of the scores pass",
    "top_k": "`TopK`: 300 of 24,000",
    "top_k_rows": "`TopK`: 5 of 1,000, in 256 rows",
    "grid_sample": "`GridSample`: 64 channels, 128×128",
    "grid_sample_rgb": "`GridSample`: 3 channels, 512×512",
    "roi_align": "`RoiAlign`: 300 regions of 7×7 bins, 256 channels",
    "einsum": "`Einsum`: `bqc,bchw->bqhw`, 100 masks of 96×96",
    "stft": "`STFT`: 30 s at 16 kHz, frames of 400",
    "dft": "`DFT`: 256 signals of 1,024",
    "dft_long": "`DFT`: one signal of 65,536",
    "col2im": "`Col2Im`: 64 channels, 3×3 blocks, stride 2, 112×112",
    "deformable_centernet": "CenterNet on ResNet-18 with three `DeformConv`s, 512×512",
}


def measure(name: str, threads: int, seconds: float) -> tuple[float, float, float]:
    """Our time, ONNX Runtime's, and the largest difference relative to the largest value."""
    import onnxruntime

    source, feeds = CASES[name]()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(source, options)
    model = tw.load(source, threads=threads)
    outputs = list(model.run(feeds).values())
    expected = session.run(None, feeds)
    difference = largest_difference(outputs, expected)
    ours, theirs = time_in_turns(
        [partial(model.run, feeds), partial(session.run, None, feeds)], seconds, pauses=threads > 1
    )
    return ours, theirs, difference.relative


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(CASES)}.  [default: all]")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="For each case and engine.")] = 1,
) -> Report:
    """Print the table. The exit status is 1 if results differ."""
    refuse_unknown(names, CASES)
    results = {name: measure(name, threads, seconds) for name in names or CASES}
    rows = [
        [TITLES[name], f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}", f"{difference:.0e}"]
        for name, (ours, theirs, difference) in results.items()
    ]
    yield f"Threads: {threads}"
    yield Table(["Case", "Tilewright (ms)", "ONNX Runtime (ms)", "Ratio", "Difference"], rows, "operators")
    if any(difference > TOLERANCE for _, _, difference in results.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    run(main)
