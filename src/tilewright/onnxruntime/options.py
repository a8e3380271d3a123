"""The options of a session and of a run, with ONNX Runtime's defaults."""

import copy
import operator
import os
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import Any, Self

import numpy as np

from tilewright.onnxruntime.errors import WrongType, WrongValue, not_offered
from tilewright.onnxruntime.values import OrtValue

__all__ = ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]


class _Choice(IntEnum):
    __str__ = Enum.__str__


class GraphOptimizationLevel(_Choice):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Choice):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Choice):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """The public class attributes are the options. Each takes only values of its default's type."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        raise not_offered(type(self).__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            default = getattr(type(self), name, None)
            if not isinstance(default, int | str):
                raise not_offered(type(self).__name__, name)
            value = _as_type(type(default), value, f"{type(self).__name__}.{name}")
        super().__setattr__(name, value)

    def _snapshot(self) -> Self:
        """A copy that later changes to these options do not reach."""
        snapshot = object.__new__(type(self))
        vars(snapshot).update({name: copy.copy(value) for name, value in vars(self).items()})
        return snapshot

    def _add_entry(self, key: str, value: str) -> None:
        if not _as_type(str, key, "A config key"):
            raise WrongValue("A config key is empty.")
        self._entries[key] = _as_type(str, value, f"The config entry {key!r}")

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise WrongValue(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


class SessionOptions(_Options):
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    enable_profiling = False
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = 0
    intra_op_num_threads = 0
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"
    use_deterministic_compute = False
    use_per_session_threads = True

    def __init__(self) -> None:
        super().__init__()
        self._sizes_by_name: dict[str, int] = {}
        self._sizes_by_denotation: dict[str, int] = {}
        self._initializers: dict[str, np.ndarray] = {}
        self._external_initializers: set[str] = set()
        """The names of the initializers that replace external data. A session copies these, and shares the rest."""
        self._files: dict[str, memoryview] = {}
        self._libraries: list[str] = []

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._get_entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = _as_type(int, size, f"The size of {name!r}")

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation.lower()] = _as_type(int, size, f"The size of {denotation!r}")

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replace a weight. Sessions share the value's array, so their runs see later edits to it."""
        if not isinstance(value, OrtValue):
            raise WrongType(f"The initializer {name!r} is a {type(value).__name__}, but must be an OrtValue.")
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise WrongValue(f"There are {len(names)} names, but {len(values)} values.")
        for name, value in zip(names, values):
            self.add_initializer(name, value)
            self._external_initializers.add(name)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise WrongValue(f"There are {len(names)} names, {len(buffers)} buffers and {len(lengths)} lengths.")
        for name, buffer, length in zip(names, buffers, lengths):
            content = memoryview(buffer).cast("B")
            if not 0 <= length <= len(content):
                raise WrongValue(f"The length of {name!r} is {length}, but its buffer holds {len(content)} bytes.")
            self._files[os.fspath(name).removeprefix("./")] = content[:length]

    def _shared_initializers(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self._initializers.items() if name not in self._external_initializers}

    def register_custom_ops_library(self, path: str) -> None:
        """Note the library for a session that falls back to ONNX Runtime. Tilewright cannot call its ops."""
        self._libraries.append(_as_type(str, path, "The library's path"))


class RunOptions(_Options):
    only_execute_path_to_fetches = False
    terminate = False

    def __init__(self) -> None:
        super().__init__()
        self._real_options: list[Any] = []
        """The real ONNX Runtime's copies of these options, in the runs that are under way there."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "terminate":
            for real in list(self._real_options):
                real.terminate = self.terminate

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._get_entry(key)


def _as_type(kind: type, value: Any, subject: str) -> Any:
    if kind is bool and not isinstance(value, str):
        return bool(value)
    if kind is int and hasattr(value, "__index__"):
        return operator.index(value)
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, kind):
        raise WrongType(f"{subject} is {value!r}, but must be of type {kind.__name__}.")
    return value
