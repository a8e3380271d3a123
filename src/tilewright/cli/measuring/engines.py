"""Tilewright and its peers, each set up to run one model on one input."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.cli.files.inputs import Feeds
from tilewright.frontends.onnx.storage import Storage
from tilewright.model import program_of, run_timed, source_of
from tilewright.ops.integer_products import IntegerProduct
from tilewright.ops.quantisation import QuantizeLinear, RoundToLevels

FULL_PRECISION = "f32"
FAST_PRECISION = "fast"
QUANTISED_PRECISION = "int8"
FAITHFUL_PRECISIONS = (FULL_PRECISION, QUANTISED_PRECISION)
"""The precisions in which a peer computes what the file asks for, and nothing coarser."""


@dataclass(frozen=True)
class Engine:
    name: str
    version: str
    run: Callable[[], Sequence[np.ndarray]]
    """Makes the engine's public call, and gives the outputs in the model's order."""
    precision: str = FULL_PRECISION


def tilewright_engine(model: tw.Model, feeds: Feeds) -> Engine:
    precision = FAST_PRECISION if is_fast(model) else FULL_PRECISION
    return Engine("Tilewright", tw.__version__, lambda: list(model.run(feeds).values()), precision)


def is_fast(model: tw.Model) -> bool:
    return source_of(model).settings.precision == "fast"


def quantises_activations(model: tw.Model) -> bool:
    operators = (node.operator for node in program_of(model)[0].nodes)
    return any(isinstance(operator, QuantizeLinear | RoundToLevels | IntegerProduct) for operator in operators)


def with_integer_precisions(
    model: tw.Model, feeds: Feeds, ours: Engine, peers: Sequence[Engine]
) -> tuple[Engine, list[Engine]]:
    """The engines of a quantised file, each labelled with the types that it multiplies, the most used first.

    Peers do not report their types, so they are labelled with the file's.
    """
    flops = Counter[str]()
    for step in run_timed(model, feeds)[1]:
        if step.flops and step.precision:
            flops.update(dict.fromkeys(step.precision.replace("float32", FULL_PRECISION).split("+"), step.flops))
    ours = replace(ours, precision="+".join(name for name, _ in flops.most_common()) or FULL_PRECISION)
    if not any(isinstance(node.operator, IntegerProduct) for node in program_of(model)[0].nodes):
        return ours, list(peers)
    return ours, [
        replace(peer, precision=f"{QUANTISED_PRECISION}+{peer.precision}".removesuffix(f"+{FULL_PRECISION}"))
        for peer in peers
    ]


def as_onnx(model: tw.Model, path: Path) -> Path | bytes:
    """What a peer can load: the file that `model` came from, or the ONNX model in it if it is a compiled file."""
    source = source_of(model)
    if source.storage.path is not None:
        return path
    from tilewright.onnxruntime.editing import embed_external_data

    message = source.message()
    embed_external_data(message, Storage(None, source.storage.blocks))
    return bytes(message.SerializeToString())


def start_peers(
    source: Path | bytes, feeds: Feeds, threads: int, names: Sequence[str] | None = None
) -> tuple[list[Engine], dict[str, str]]:
    """The peers that can run this model, and for each of the others, why not. `names` may pick among `PEERS`."""
    engines = []
    skipped = {}
    for name in names or PEERS:
        module, start = PEERS[name]
        if find_spec(module) is None:
            skipped[name] = "it is not installed"
            continue
        try:
            started = start(name, source if isinstance(source, bytes) else str(source), feeds, threads)
            for engine in started:
                engine.run()
            engines += started
        # The peers' exceptions share no base, and a peer that fails must not hide the others' results.
        except Exception as error:
            skipped[name] = f"it failed: {' '.join(str(error).split())}"
    return engines, skipped


def _start_onnxruntime(name: str, source: str | bytes, feeds: Feeds, threads: int) -> list[Engine]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Fatal errors only: the others arrive as exceptions too.
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return [Engine(name, onnxruntime.__version__, lambda: session.run(None, feeds))]


def _start_openvino(name: str, source: str | bytes, feeds: Feeds, threads: int) -> list[Engine]:
    """One engine in float32, and a second where OpenVINO, left alone, would pick a lower precision on this CPU."""
    # OpenVINO reports its own import, unless importing this package fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    model = core.read_model(source)

    def start(precision: str) -> Engine:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": precision,
        }
        compiled = core.compile_model(model, "CPU", settings)
        return Engine(name, openvino.__version__.partition("-")[0], lambda: compiled(feeds).to_tuple(), precision)

    default = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    engines = [start(FULL_PRECISION)]
    # Under ONEDNN_MAX_CPU_ISA it still names bfloat16 as its default, but may no longer run it.
    if default != FULL_PRECISION and not os.environ.get("ONEDNN_MAX_CPU_ISA"):
        engines.append(start(default))
    return engines


PEERS = {"ONNX Runtime": ("onnxruntime", _start_onnxruntime), "OpenVINO": ("openvino", _start_openvino)}
