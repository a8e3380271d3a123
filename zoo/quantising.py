"""Quantises models with ONNX Runtime's tool, in the forms that the benchmark and the tests use."""

import logging
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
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


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Iterable[dict[str, np.ndarray]]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._samples, None)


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
