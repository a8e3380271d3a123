"""A piece of a run, as `explain` shows it."""

from dataclasses import dataclass, field

import numpy as np

# What only `explain` measures is no part of a compiled file.
_NOT_STORED = {"is_stored": False}


@dataclass(slots=True)
class Step:
    """A piece of a plan as a user sees it: some ops, and how they are computed.

    Its shape, flops, bytes and tensors can be relied on only in a plan that is made for `explain`.
    """

    ops: tuple[str, ...]
    algorithm: str = ""
    reason: str = ""
    name: str = ""
    shape: tuple[int, ...] = ()
    flops: int = 0
    """Multiplications and additions by the ops' definition. An algorithm may do fewer."""
    bytes_moved: int = 0
    """The size of the tensors that its kernels read and write, with the weights as packed. Each counts once."""
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    """The ids of the graph's tensors, without constants. A view counts as written by the steps that fill it."""
    zeros: float = 0.0
    """The share of its constant weights that are zero."""
    gain: float = 1.0
    """How many times as fast skipping them is as the best dense algorithm, by the selector's estimates."""
    precision: str = ""
    """The type of the weights that its products really multiply, such as float32, int16 or int8."""
    is_host: bool = False
    seconds: float = 0.0
    kernels: list[str] = field(default_factory=list)
    onnx_types: tuple[str, ...] = ()
    """In an ONNX model, the types of the nodes that its ops came from."""
    skipped: float = field(default=0.0, metadata=_NOT_STORED)
    """The share of its products that were skipped, because their inputs were zero."""
    tally: np.ndarray | None = field(default=None, compare=False, repr=False, metadata=_NOT_STORED)
    """The one element to which its kernels add those products."""

    @property
    def title(self) -> str:
        return "+".join(self.ops) + (f" {self.name!r}" if self.name else "")
