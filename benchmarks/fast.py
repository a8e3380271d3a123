"""Measure precision="fast": its speed, its error beside that of bfloat16 products, and what rapidocr reads with it."""

import os
import statistics
from collections.abc import Callable
from typing import Annotated

import numpy as np
import onnx
import typer

import tilewright as tw
from benchmarks import real_models
from benchmarks.programs import run_program
from benchmarks.report import describe_machine, markdown_table
from benchmarks.shipped import MissingModelError
from benchmarks.suite import MODELS, build
from examples.timm_resnet import DownloadError
from tilewright.cli.comparison import compare
from tilewright.cli.inputs import Feeds
from tilewright.cli.terminal import report_errors, warn
from tilewright.model import run_timed

TRAINED: dict[str, Callable[[], tuple[bytes, Feeds]]] = {
    "real_resnet18": lambda: (real_models.resnet("resnet18"), {"image": real_models.photos()[1]}),
    "real_resnet50": lambda: (real_models.resnet("resnet50"), {"image": real_models.photos()[1]}),
    "ocr_detector": lambda: real_models.ocr("ocr_detector"),
    "ocr_recogniser": lambda: real_models.ocr("ocr_recogniser"),
    "minilm": real_models.minilm,
    "whisper_encoder": real_models.whisper_encoder,
}
_TIMED = (*MODELS, "ocr_detector", "ocr_recogniser", "minilm", "whisper_encoder")
_PARTS = ("speed", "error", "text")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
PROMISED_SHARE = 0.25
"""The most that the error may be, as a share of bfloat16's."""
_PAGES = 20


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(_PARTS)}.  [default: all]")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Only this model; repeat it.")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 2.0,
) -> None:
    """Print the tables. The exit status is 1 if an error breaks the promise, or if rapidocr reads another text."""
    for given, known in ((parts, _PARTS), (model, dict.fromkeys([*_TIMED, *TRAINED]))):
        if unknown := [name for name in given or [] if name not in known]:
            raise typer.BadParameter(f"there is no {', '.join(unknown)}. The choices are {', '.join(known)}.")
    print(describe_machine())
    is_kept = True
    if "speed" in (parts or _PARTS):
        print_speed([name for name in _TIMED if not model or name in model], threads or [1, 2], seconds)
    if "error" in (parts or _PARTS):
        is_kept &= print_errors([name for name in TRAINED if not model or name in model])
    if "text" in (parts or _PARTS):
        is_kept &= print_text_agreement()
    if not is_kept:
        raise typer.Exit(1)


def print_speed(names: list[str], thread_counts: list[int], seconds: float) -> None:
    rows, gains = [], {count: list[list[float | None]]() for count in thread_counts}
    for name in names:
        if (found := _model(name)) is None:
            continue
        source, feeds = found
        for count in thread_counts:
            warn(f"Timing {name}, threads: {count}")
            plain, fast = (tw.load(source, threads=count, precision=precision) for precision in ("float32", "fast"))
            comparison = compare(fast, source, feeds, seconds, other_precision=plain)
            bfloat16 = next((peer for peer in comparison.peers if peer.precision == "bf16"), None)
            others = (comparison.other_precision, comparison.fastest_rival, bfloat16)
            gains[count].append([comparison.ratio(other) if other else None for other in others])
            rows.append([name, str(count), f"{comparison.ours.seconds * 1e3:.2f}", *map(_ratio, gains[count][-1])])
    for count, table in gains.items():
        means = [statistics.geometric_mean(filter(None, column)) if all(column) else None for column in zip(*table)]
        rows += [["geometric mean", str(count), "", *map(_ratio, means)]] if len(table) > 1 else []
    titles = ["Model", "Threads", "fast (ms)", "Over float32", "Over the faster peer", "Over OpenVINO's bfloat16"]
    print(f"\n{markdown_table(titles, rows)}")


def print_errors(names: list[str]) -> bool:
    """Whether every model keeps the promise."""
    rows, shares = [], []
    for name in names:
        if (found := _model(name)) is not None:
            warn(f"Measuring {name}")
            ours, bfloat16, integer_share = errors(*found)
            shares.append(ours / bfloat16)
            rows.append([name, f"{integer_share:.0%}", f"{ours:.1e}", f"{bfloat16:.1e}", f"{shares[-1]:.3f}"])
    print(f"\n{markdown_table(['Model', 'Work in int16', 'fast', 'bfloat16 products', 'Share'], rows)}")
    return all(share <= PROMISED_SHARE for share in shares)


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
    model, nodes = onnx.load_from_string(source), []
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


def print_text_agreement() -> bool:
    """Whether rapidocr reads the same text with fast as on ONNX Runtime."""
    warn(f"Reading {_PAGES} pages on each engine")
    os.environ["TILEWRIGHT_PRECISION"] = "fast"
    try:
        ours, theirs = (run_program("rapidocr", _PAGES - 1, on_tilewright=side).results for side in (True, False))
    except MissingModelError as error:
        warn(f"rapidocr was left out: {error}")
        return True
    finally:
        del os.environ["TILEWRIGHT_PRECISION"]
    same = sum(our["texts"] == their["texts"] for our, their in zip(ours, theirs))
    print(f"\nrapidocr reads the same text as on ONNX Runtime on {same} of {_PAGES} pages.")
    return same == _PAGES


def _model(name: str) -> tuple[bytes, Feeds] | None:
    if name in MODELS:
        source, x = build(name)
        return source, {"x": x}
    try:
        return TRAINED[name]()
    except (DownloadError, MissingModelError) as error:
        warn(f"{name} was left out: {error}")
        return None


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


if __name__ == "__main__":
    with report_errors():
        typer.run(main)
