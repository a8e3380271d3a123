"""Writes a session's profile as a Chrome trace, with the event names that readers of ONNX Runtime's look for."""

import json
import os
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from tilewright.onnxruntime.providers import CPU
from tilewright.runtime.step import Step
from tilewright.support.atomic import open_atomically

# ONNX Runtime's own limit. Later events are dropped.
_MOST_EVENTS = 1_000_000


class Trace:
    def __init__(self, prefix: str) -> None:
        now = datetime.now()
        self._name = f"{prefix}_{now:%Y-%m-%d_%H-%M-%S}_{now.microsecond:06}.json"
        self._path = Path(self._name).absolute()
        self._events: list[dict[str, Any]] = []
        self.start_time_ns = time.time_ns()
        self._origin = time.perf_counter()

    def add_phase(self, name: str, started: float) -> None:
        """Record a phase of the session, from the `time.perf_counter()` at its start until now."""
        self._add("Session", name, started, time.perf_counter() - started, {})

    def add_run(self, started: float, steps: Sequence[Step]) -> None:
        """Record a run that has just ended. Steps have only durations, so they are laid end to end, up to now."""
        start = time.perf_counter() - sum(step.seconds for step in steps)
        for step in steps:
            ops = "+".join(step.ops)
            details = {"op_name": ops, "provider": CPU, "algorithm": step.algorithm, "output_shape": list(step.shape)}
            self._add("Node", f"{step.name or ops}_kernel_time", start, step.seconds, details)
            start += step.seconds
        self.add_phase("model_run", started)

    def write(self) -> str:
        """Write the file, and give its name."""
        with open_atomically(self._path) as file:
            file.write(("[\n" + ",\n".join(map(json.dumps, list(self._events))) + "\n]\n").encode())
        return self._name

    def _add(self, category: str, name: str, started: float, seconds: float, details: dict[str, Any]) -> None:
        if len(self._events) < _MOST_EVENTS:
            microseconds = {"ts": round((started - self._origin) * 1e6), "dur": round(seconds * 1e6)}
            thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append({"cat": category, **thread, **microseconds, "ph": "X", "name": name, "args": details})
