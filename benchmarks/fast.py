"""Measure precision="fast": its speed, its error beside that of bfloat16 products, and what rapidocr reads with it."""

import os
import statistics
from collections.abc import Callable
from typing import Annotated

import numpy as np
import onnx
import typer

import tilewright as tw
from benchmarks import speed
from benchmarks.report import Report, refuse_unknown, run
from examples.timm_resnet import DownloadError
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.measuring.comparison import compare
from tilewright.cli.terminal import warn
from tilewright.model import run_timed
from zoo import real_models
from zoo.detectors import in_order_of
from zoo.programs import run_program
from zoo.shipped import MissingModelError
from zoo.tables import Table

TRAINED: dict[str, Callable[[], tuple[bytes, Feeds]]] = {
    "real_resnet18": lambda: (real_models.resnet("resnet18"), {"image": real_models.photos()[1]}),
    "real_resnet50": lambda: (real_models.resnet("resnet50"), {"image": real_models.photos()[1]}),
    "ocr_detector": lambda: real_models.ocr("ocr_detector"),
    "ocr_recogniser": lambda: real_models.ocr("ocr_recogniser"),
    "minilm": real_models.minilm,
    "whisper_encoder": real_models.whisper_encoder,
}
_TIMED = (*speed.TABLES["suite"], *speed.TABLES["deployed"])
_PARTS = ("speed", "error", "text")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
PROMISED_SHARE = 0.25
"""The most that the error may be, as a share of bfloat16's."""
_PAGES = 20
_AVX2_HELP = "Hold Tilewright and OpenVINO to AVX2. ONNX Runtime has no such switch, so it is not timed."


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(_PARTS)}.  [default: all]")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Only this model; repeat it.")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 2.0,
    avx2: Annotated[bool, typer.Option("--avx2", help=_AVX2_HELP)] = False,
) -> Report:
    """Print the tables. The exit status is 1 if an error breaks the promise, or if rapidocr reads another text."""
    refuse_unknown(parts, _PARTS)
    refuse_unknown(model, dict.fromkeys([*speed.NAMES, *TRAINED]))
    if avx2:
        os.environ.update(TILEWRIGHT_ISA="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    is_kept = True
    if "speed" in (parts or _PARTS):
        # OpenVINO crashes on the recogniser under its cap.
        names = [name for name in model or _TIMED if not (avx2 and name == "ocr_recogniser")]
        yield speed_table(names, threads or [1, 2], seconds, "OpenVINO" if avx2 else None)
    if "error" in (parts or _PARTS):
        table, is_kept = error_table([name for name in TRAINED if not model or name in model])
        yield table
    if "text" in (parts or _PARTS):
        sentence, is_same = text_agreement()
        is_kept &= is_same
        yield sentence
    if not is_kept:
        raise typer.Exit(1)


def speed_table(names: list[str], thread_counts: list[int], seconds: float, only_peer: str | None) -> Table:
    rows = []
    ratios = {count: list[dict[str, float]]() for count in thread_counts}
    for name in names:
        if (found := _model(name)) is None:
            continue
        for count in thread_counts:
            warn(f"Timing {name}, threads: {count}")
            milliseconds, row_ratios = time_fast(name, *found, count, seconds, only_peer)
            ratios[count].append(row_ratios)
            rows.append(([name, str(count), f"{milliseconds:.2f}"], row_ratios))
    titles = list(dict.fromkeys(title for _, row_ratios in rows for title in row_ratios))
    for count, table in ratios.items():
        if len(table) > 1:
            complete = [title for title in titles if all(title in row for row in table)]
            means = {title: statistics.geometric_mean(row[title] for row in table) for title in complete}
            rows.append((["geometric mean", str(count), ""], means))
    lines = [[*cells, *(f"{row[title]:.2f}" if title in row else "" for title in titles)] for cells, row in rows]
    return Table(["Model", "Threads", "fast (ms)", *titles], lines, "fast_speed")


def time_fast(
    name: str, source: bytes, feeds: Feeds, threads: int, seconds: float, only_peer: str | None
) -> tuple[float, dict[str, float]]:
    """The milliseconds of a run with fast, and ratios of times by their column's title."""
    plain, fast = (tw.load(source, threads=threads, precision=precision) for precision in ("float32", "fast"))
    peer_names = [only_peer] if only_peer else None
    align = in_order_of if name == "rt_detr" else None
    comparison = compare(fast, source, feeds, seconds, other_precision=plain, align=align, peer_names=peer_names)
    ratios = {"Over float32": comparison.ratio(comparison.other_precision)}
    if rival := comparison.fastest_rival:
        ratios[f"Over {only_peer or 'the faster peer'}"] = comparison.ratio(rival)
    if bfloat16 := next((each for each in comparison.peers if each.precision == "bf16"), None):
        ratios["Over OpenVINO's bfloat16"] = comparison.ratio(bfloat16)
    return comparison.ours.seconds * 1e3, ratios


def error_table(names: list[str]) -> tuple[Table, bool]:
    """The table of errors, and whether every model keeps the promise."""
    rows = []
    shares = []
    for name in names:
        if (found := _model(name)) is not None:
            warn(f"Measuring {name}")
            ours, bfloat16, integer_share = errors(*found)
            shares.append(ours / bfloat16)
            rows.append([name, f"{integer_share:.0%}", f"{ours:.1e}", f"{bfloat16:.1e}", f"{shares[-1]:.3f}"])
    table = Table(["Model", "Work in int16", "fast", "bfloat16 products", "Share"], rows, "fast_error")
    return table, all(share <= PROMISED_SHARE for share in shares)


def errors(source: bytes, feeds: Feeds) -> tuple[float, float, float]:
    """The errors of fast and of bfloat16 products, and the share of the work that fast did in integers.

    An error is the root mean square of the first output's gap from an exact float32 run, over that run's own.
    """
    fast = tw.load(source, precision="fast")
    outputs, steps = run_timed(fast, feeds)
    wanted, rounded = (tw.load(each, exact=True).run(feeds) for each in (source, with_bfloat16_products(source)))
    name = fast.outputs[0].name
    ours, theirs = (np.linalg.norm(y[name] - wanted[name]) / np.linalg.norm(wanted[name]) for y in (outputs, rounded))
    integer_flops = sum(step.flops for step in steps if "int16" in step.precision)
    return float(ours), float(theirs), integer_flops / sum(step.flops for step in steps)


def with_bfloat16_products(source: bytes) -> bytes:
    """The model with both operands of each product rounded to bfloat16. Sums and all other ops stay in float32."""
    model = onnx.load_from_string(source)
    nodes = []
    for position, node in enumerate(model.graph.node):
        for number in (0, 1) if node.op_type in _PRODUCTS else ():
            narrow, wide = (f"{kind} operand {number} of node {position}" for kind in ("narrow", "wide"))
            nodes.append(onnx.helper.make_node("Cast", [node.input[number]], [narrow], to=onnx.TensorProto.BFLOAT16))
            nodes.append(onnx.helper.make_node("Cast", [narrow], [wide], to=onnx.TensorProto.FLOAT))
            node.input[number] = wide
        nodes.append(node)
    graph = model.graph
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model.SerializeToString()


def text_agreement() -> tuple[str, bool]:
    """A sentence on what rapidocr reads with fast, and whether that is the same text as on ONNX Runtime."""
    warn(f"Reading {_PAGES} pages on each engine")
    os.environ["TILEWRIGHT_PRECISION"] = "fast"
    try:
        ours, theirs = (run_program("rapidocr", _PAGES - 1, on_tilewright=side).results for side in (True, False))
    except MissingModelError as error:
        return f"rapidocr was left out: {error}", True
    finally:
        del os.environ["TILEWRIGHT_PRECISION"]
    same = sum(our["texts"] == their["texts"] for our, their in zip(ours, theirs))
    return f"rapidocr reads the same text as on ONNX Runtime on {same} of {_PAGES} pages.", same == _PAGES


def _model(name: str) -> tuple[bytes, Feeds] | None:
    try:
        if name in TRAINED:
            return TRAINED[name]()
        source, x = speed.case(name)
        return source, {"x": x}
    except (DownloadError, MissingModelError) as error:
        warn(f"{name} was left out: {error}")
        return None


if __name__ == "__main__":
    run(main)
