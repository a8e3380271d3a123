"""Quantises models with ONNX Runtime's tool, in the forms that the benchmark and the tests use."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import version_converter
from onnxruntime import quantization

STATIC_FORMS: dict[str, dict[str, Any]] = {
    # The tool's defaults, which are int8 activations and weights, with a scale for each filter.
    "qdq": {"quant_format": quantization.QuantFormat.QDQ, "per_channel": True},
    # The tool advises uint8 activations for this format on x86.
    "qoperator": {
        "quant_format": quantization.QuantFormat.QOperator,
        "per_channel": True,
        "activation_type": quantization.QuantType.QUInt8,
    },
}
# The first opset whose quantisers take a scale for each filter.
_LEAST_OPSET = 13


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Iterable[dict[str, np.ndarray]]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._samples, None)


def prepared(source: bytes) -> bytes:
    """The model as ONNX Runtime advises before quantising: with its constants and batch norms folded."""
    model = onnx.load_from_string(source)
    if any(opset.domain == "" and opset.version < _LEAST_OPSET for opset in model.opset_import):
        source = version_converter.convert_version(model, _LEAST_OPSET).SerializeToString()

    def fold(given: Path, result: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(result)
        options.log_severity_level = 3
        onnxruntime.InferenceSession(given, options, ["CPUExecutionProvider"])

    return _converted(source, fold)


def static(source: bytes, samples: Iterable[dict[str, np.ndarray]], **options: Any) -> bytes:
    """The model with its activations' ranges calibrated on `samples`. `options` go to `quantize_static`."""
    reader = _Samples(samples)
    return _converted(source, lambda given, result: quantization.quantize_static(given, result, reader, **options))


def dynamic(source: bytes, **options: Any) -> bytes:
    """The model with 8-bit weights, and activations that each run quantises. `options` go to `quantize_dynamic`."""
    return _converted(source, lambda given, result: quantization.quantize_dynamic(given, result, **options))


def _converted(source: bytes, tool: Callable[[Path, Path], None]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "given.onnx")
        result = Path(folder, "result.onnx")
        given.write_bytes(source)
        # The tool warns on the root logger, for every model that it has not prepared itself.
        logging.disable(logging.WARNING)
        try:
            tool(given, result)
        finally:
            logging.disable(logging.NOTSET)
        return result.read_bytes()
