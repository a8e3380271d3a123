"""Lets a session see the edits that its program makes to the arrays of `SessionOptions.add_initializer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.tensors import raw_bytes
from tilewright.loading.source import Source
from tilewright.model import Model
from tilewright.runtime.requests import RunLog


class SharingModel(Model):
    """A model that compares the shared arrays with its weights in each run.

    An array is folded and packed like any weight until its first edit. From then on it is fed as an input.
    """

    def __init__(self, source: Source, arrays: Mapping[str, np.ndarray]) -> None:
        """The initializers of `source` that `arrays` names must hold those arrays' values."""
        message = source.message()
        tensors = [tensor for tensor in message.graph.initializer if tensor.name in arrays]
        self._arrays = {tensor.name: arrays[tensor.name] for tensor in tensors}
        self._loaded = {tensor.name: bytes(raw_bytes(tensor, source.storage)) for tensor in tensors}
        self._edited: set[str] = set()
        self._unlisted = self._arrays.keys() - {value.name for value in message.graph.input}
        """The weights that the file does not list as inputs, and that a caller therefore may not feed."""
        for tensor in tensors:
            if tensor.name in self._unlisted:
                _list_as_input(message.graph, tensor)
        super().__init__(source.edited(message))

    def _run_by_name(self, inputs: Mapping[str, Any], log: RunLog | None = None) -> dict[str, np.ndarray]:
        if unknown := self._unlisted.intersection(inputs):
            raise InvalidArgumentError(f"The model has no input named {unknown.pop()!r}.")
        edited = {name: array for name, array in self._arrays.items() if self._is_edited(name)}
        self._edited.update(edited)
        return super()._run_by_name({**edited, **inputs}, log)

    def _is_edited(self, name: str) -> bool:
        # Unlike ==, startswith compares with any buffer by one memcmp, and copies nothing.
        content = self._arrays[name].reshape(-1).view(np.uint8).data
        return name in self._edited or not self._loaded[name].startswith(content)


def _list_as_input(graph: Message, tensor: Message) -> None:
    tensor_type = graph.input.add(name=tensor.name).type.tensor_type
    tensor_type.elem_type = tensor.data_type
    for size in tensor.dims:
        tensor_type.shape.dim.add(dim_value=size)
