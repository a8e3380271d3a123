"""Links an exported model into a shared library, and calls it through ctypes."""

import ctypes
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import helper


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 8),
    )

    @classmethod
    def of(cls, x: np.ndarray) -> "Tensor":
        return cls(x.ctypes.data, helper.np_dtype_to_tensor_dtype(x.dtype), x.ndim, x.shape)

    def copied(self) -> np.ndarray:
        x = np.empty(self.shape[: self.rank], helper.tensor_dtype_to_np_dtype(self.type))
        ctypes.memmove(x.ctypes.data, self.data, x.nbytes)
        return x


class StatusError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class CLibrary:
    """The model that was exported to `folder` under the name `net`, which has so many `outputs`."""

    def __init__(self, folder: Path, outputs: int) -> None:
        subprocess.run(["cc", "-shared", "-o", "net.so", "net.o", "-pthread", "-lm"], cwd=folder, check=True)
        self.folder = folder
        self.functions = ctypes.CDLL(str(folder / "net.so"))
        self.functions.net_error.restype = ctypes.c_char_p
        self.outputs_type = Tensor * outputs

    def open(self, threads: int, weights: Path | None = None) -> ctypes.c_void_p:
        model = ctypes.c_void_p()
        path = bytes(weights or self.folder / "net.weights")
        self.check(self.functions.net_open(path, threads, ctypes.byref(model)))
        return model

    def run(self, model: ctypes.c_void_p, inputs: Sequence[np.ndarray | Tensor]) -> list[np.ndarray]:
        tensors = [x if isinstance(x, Tensor) else Tensor.of(x) for x in inputs]
        outputs = self.outputs_type()
        self.check(self.functions.net_run(model, (Tensor * len(tensors))(*tensors), outputs))
        results = [output.copied() for output in outputs]
        self.functions.net_free(outputs)
        return results

    def close(self, model: ctypes.c_void_p) -> None:
        self.functions.net_close(model)

    def check(self, status: int) -> None:
        if status:
            raise StatusError(status, self.functions.net_error(status).decode())
