"""The list that compiled graphs add their steps to while `explain` runs a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from tilewright.runtime.step import Step

_steps: ContextVar[list[Step] | None] = ContextVar("steps", default=None)
recorded_steps = _steps.get


@contextmanager
def recording() -> Iterator[list[Step]]:
    steps: list[Step] = []
    token = _steps.set(steps)
    try:
        yield steps
    finally:
        _steps.reset(token)


def pytorch_step(op: str, name: str, reason: str, result: object, seconds: float) -> Step:
    shape = tuple(result.shape) if isinstance(result, torch.Tensor) else ()
    return Step((op,), "pytorch", reason, name, shape, is_host=True, seconds=seconds)
