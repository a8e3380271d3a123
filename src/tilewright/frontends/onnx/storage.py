"""Holds the bytes of a model's large tensors apart from its graph, so that keeping the source costs no second copy."""

import os
import weakref
from collections import UserDict
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.files import Message, all_parts
from tilewright.runtime.recoverable import RecoverableArray, RecoverableBytes
from tilewright.support.internals import address_of

EXTERNAL = 1
"""ONNX's `data_location` for a tensor whose values are outside its message."""
# Smaller tensors are most of a model's count, and almost none of its size.
LEAST_BYTES = 1024
# Tied weights name the same external data a few times. A small file could name it without end.
_MOST_READINGS = 4
_SPARE_BYTES = 256 << 20


class Blocks(UserDict):
    """Bytes by location and offset. A block that is stored as `RecoverableBytes` is read like any other."""

    def __getitem__(self, place: tuple[str, str]) -> bytes | memoryview:
        block: bytes | memoryview | RecoverableBytes = self.data[place]
        return block.read().data if isinstance(block, RecoverableBytes) else block


@dataclass
class Storage:
    """The external data of one model. What is not yet among the `blocks` is read from beside `path`, and added."""

    path: Path | None = None
    blocks: MutableMapping[tuple[str, str], bytes | memoryview] = field(default_factory=Blocks)
    """The bytes that have been read, by location and offset. The program's constants are views of them."""
    sparse_elements: int = field(default=0, init=False)
    """The number of elements in all the sparse tensors so far, counting their zeros."""
    widened: dict[tuple[str, str], tuple[np.dtype, weakref.ref]] = field(default_factory=dict, init=False)
    """For each block of 16-bit floats, their type and the float32 array that was made of them."""
    _ends: dict[object, int] = field(default_factory=dict, init=False)
    _excess: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.blocks, Blocks):
            self.blocks = Blocks(self.blocks)

    def make_recoverable(
        self, block_of: Callable[[np.ndarray], RecoverableBytes | None], constants: Iterable[np.ndarray]
    ) -> None:
        """Let go of each block for which `block_of` gives a recoverable one. A mapped file's blocks cost nothing.

        A block of 16-bit floats goes too if one of the program's `constants` holds them widened.
        """
        assert isinstance(self.blocks, Blocks)
        kept = {(address_of(value), value.size) for value in constants}
        for place, data in list(self.blocks.data.items()):
            if not isinstance(data, bytes):
                continue
            block = block_of(np.frombuffer(data, np.uint8))
            if place in self.widened:
                dtype, reference = self.widened.pop(place)
                wide = reference()
                if wide is not None and (address_of(wide), len(data) // dtype.itemsize) in kept:
                    wide_block = block_of(wide)
                    block = RecoverableBytes(np.frombuffer(data, np.uint8))
                    block.drop(partial(_narrow, RecoverableArray(wide_block, wide) if wide_block else wide, dtype))
            if block is not None:
                self.blocks[place] = block

    def count_reading(self, location: str, offset: str, size: int) -> None:
        """Refuse a model whose tensors add up to far more than their data. A pickle has no files to measure."""
        in_file = location and offset.isdecimal()
        key, end = (os.path.normpath(location), int(offset) + size) if in_file else (("", offset), size)
        gained = max(end - self._ends.get(key, 0), 0)
        self._ends[key] = self._ends.get(key, 0) + gained
        self._excess += size - _MOST_READINGS * gained
        if self._excess > _SPARE_BYTES:
            raise UnsupportedError(
                f"too many tensors share its external data. Together they may take {_SPARE_BYTES >> 20} MiB and "
                f"{_MOST_READINGS} times the size of that data."
            )

    def take_weights(self, model: Message) -> None:
        """Move the values of the main graph's large tensors here. They become external data with no file name."""
        attributes = (attribute for node in model.graph.node for attribute in node.attribute)
        tensors = [*model.graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]
        for number, tensor in enumerate(tensors):
            if tensor.data_location != EXTERNAL and len(data := tensor.raw_data) >= LEAST_BYTES:
                self.hold(tensor, number, data)

    def hold(self, tensor: Message, number: int, data: bytes) -> None:
        """Keep the values of the main graph's tensor `number`, and make its message point here."""
        self.blocks["", str(number)] = data
        tensor.ClearField("raw_data")
        tensor.ClearField("external_data")
        tensor.data_location = EXTERNAL
        tensor.external_data.add(key="offset", value=str(number))


def _narrow(wide: np.ndarray | RecoverableArray, dtype: np.dtype, memory: np.ndarray) -> None:
    memory.view(dtype)[...] = np.asarray(wide).reshape(-1)


def external_tensors(model: Message) -> list[Message]:
    return [tensor for tensor in all_parts(model, "TensorProto") if tensor.data_location == EXTERNAL]
