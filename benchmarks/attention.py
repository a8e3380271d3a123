"""Time attention as one step, against the same ops run one by one, and against ONNX Runtime."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated
from unittest import mock

import numpy as np
import onnxruntime
import typer
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from benchmarks.report import Report, run
from examples.timm_resnet import download
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.compiler import shaped_passes
from tilewright.compiler.shaped_passes.join_attention import join_attention
from zoo.tables import Table

Workload = tuple[bytes, dict[str, np.ndarray]]
_LEAST_ROUNDS = 3


def minilm(tokens: int) -> Workload:
    words = np.random.default_rng(0).integers(0, 30_000, (1, tokens))
    feeds = {"input_ids": words, "attention_mask": np.ones_like(words), "token_type_ids": np.zeros_like(words)}
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx").read_bytes(), feeds


def one_attention(heads: int, queries: int, keys: int, channels: int = 64) -> Workload:
    """The heads are split from each token and joined again, as in a transformer."""
    generator = np.random.default_rng(0)
    tokens = {"q": queries, "k": keys, "v": keys}
    feeds = {name: generator.standard_normal((1, count, heads, channels), np.float32) for name, count in tokens.items()}
    nodes = [
        helper.make_node("Transpose", ["q"], ["queries"], perm=[0, 2, 1, 3]),
        helper.make_node("Transpose", ["k"], ["keys"], perm=[0, 2, 3, 1]),
        helper.make_node("Transpose", ["v"], ["values"], perm=[0, 2, 1, 3]),
        helper.make_node("MatMul", ["queries", "keys"], ["products"]),
        helper.make_node("Mul", ["products", "scale"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "values"], ["mixed"]),
        helper.make_node("Transpose", ["mixed"], ["y"], perm=[0, 2, 1, 3]),
    ]
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feeds.items()]
    scale = numpy_helper.from_array(np.array(channels**-0.5, np.float32), "scale")
    graph = helper.make_graph(nodes, "attention", inputs, [helper.make_empty_tensor_value_info("y")], [scale])
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString(), feeds


WORKLOADS: dict[str, Callable[[], Workload]] = {
    **{f"all-MiniLM-L6-v2, {tokens} tokens": partial(minilm, tokens) for tokens in (16, 128, 512)},
    "12 heads, 1 query, 512 keys": partial(one_attention, 12, 1, 512),
    **{f"{heads} heads, {n:,} tokens": partial(one_attention, heads, n, n) for heads, n in ((12, 197), (6, 1500))},
    "4 heads, 4,096 tokens": partial(one_attention, 4, 4096, 4096),
}


def measure(workload: Workload, threads: int, seconds: float) -> list[float]:
    """The median times of attention as one step, op by op, and on ONNX Runtime. The three take turns."""
    source, feeds = workload
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Else it would spin into our turn.
    joined, apart = (tw.load(source, threads=threads) for _ in range(2))
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    with mock.patch.object(shaped_passes, "PASSES", [x for x in shaped_passes.PASSES if x is not join_attention]):
        apart.run(feeds)
    if largest_difference(list(joined.run(feeds).values()), session.run(None, feeds)).relative > TOLERANCE:
        raise SystemExit("The results differ from ONNX Runtime's.")
    engines = (joined.run, apart.run, partial(session.run, None))
    rounds = list[list[float]]()
    while len(rounds) < _LEAST_ROUNDS or sum(map(sum, rounds)) < seconds:
        rounds.append([_time(engine, feeds) for engine in engines])
    return [statistics.median(times) for times in zip(*rounds)]


def _time(engine: Callable[[dict[str, np.ndarray]], object], feeds: dict[str, np.ndarray]) -> float:
    started = time.perf_counter()
    engine(feeds)
    return time.perf_counter() - started


def main(
    threads: Annotated[int, typer.Option(min=1)] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="The least time to measure each row for.")] = 2,
) -> Report:
    rows = []
    for name, make in WORKLOADS.items():
        joined, *others = times = measure(make(), threads, seconds)
        rows.append([name, *(f"{each * 1e3:.2f}" for each in times), *(f"{each / joined:.2f}" for each in others)])
    header = ["Model", "One step (ms)", "Op by op (ms)", "ONNX Runtime (ms)", "Gain", "Ratio"]
    yield f"Threads: {threads}"
    yield Table(header, rows, "attention")


if __name__ == "__main__":
    run(main)
