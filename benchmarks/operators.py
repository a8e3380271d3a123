"""Time ops that sample, select and transform against ONNX Runtime: alone, and in two detectors."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer
from onnx import helper, numpy_helper

import tilewright as tw
from benchmarks import deployed
from benchmarks.detectors import deformable_centernet, in_order_of
from benchmarks.report import describe_machine, markdown_table
from tilewright.cli.accuracy import TOLERANCE, largest_difference
from tilewright.cli.comparison import time_in_turns
from tilewright.cli.terminal import report_errors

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


def rt_detr() -> Case:
    source, x = deployed.build("rt_detr")
    return source, {"x": x}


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
    "rt_detr": rt_detr,
}


def measure(name: str, threads: int, seconds: float) -> tuple[float, float, float]:
    """Our time, ONNX Runtime's, and the largest difference relative to the largest value."""
    import onnxruntime

    source, feeds = CASES[name]()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session, model = onnxruntime.InferenceSession(source, options), tw.load(source, threads=threads)
    outputs, expected = list(model.run(feeds).values()), session.run(None, feeds)
    difference = largest_difference(in_order_of(expected, outputs) if name == "rt_detr" else outputs, expected)
    ours, theirs = time_in_turns([partial(model.run, feeds), partial(session.run, None, feeds)], seconds)
    return ours, theirs, difference.relative


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(CASES)}.  [default: all]")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="For each case and engine.")] = 1,
) -> None:
    """Print the table. The exit status is 1 if results differ."""
    if unknown := [name for name in names or [] if name not in CASES]:
        raise typer.BadParameter(f"there is no {', '.join(unknown)}. The cases are {', '.join(CASES)}.")
    results = {name: measure(name, threads, seconds) for name in names or CASES}
    rows = [
        [name, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}", f"{difference:.0e}"]
        for name, (ours, theirs, difference) in results.items()
    ]
    print(f"{describe_machine()}, threads: {threads}\n")
    print(markdown_table(["Case", "Tilewright (ms)", "ONNX Runtime (ms)", "Ratio", "Difference"], rows))
    if any(difference > TOLERANCE for _, _, difference in results.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    with report_errors():
        typer.run(main)
