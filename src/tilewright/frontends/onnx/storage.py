"""Holds the bytes of a model's large tensors apart from its graph, so that keeping the source costs no second copy."""

from dataclasses import dataclass, field
from pathlib import Path

from tilewright.frontends.onnx.files import Message

EXTERNAL = 1
"""ONNX's `data_location` for a tensor whose values are outside its message."""
# Smaller tensors are most of a model's count, and almost none of its size.
_LEAST_BYTES = 1024


@dataclass(frozen=True)
class Storage:
    """The external data of one model. What is not yet among the `blocks` is read from beside `path`, and added."""

    path: Path | None = None
    blocks: dict[tuple[str, str], bytes] = field(default_factory=dict)
    """By location and offset. The program's constants are views of these."""

    def take_weights(self, model: Message) -> None:
        """Move the values of the main graph's large tensors here. They become external data with no file name."""
        attributes = (attribute for node in model.graph.node for attribute in node.attribute)
        tensors = [*model.graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]
        for number, tensor in enumerate(tensors):
            if tensor.data_location != EXTERNAL and len(data := tensor.raw_data) >= _LEAST_BYTES:
                self.blocks["", str(number)] = data
                tensor.ClearField("raw_data")
                tensor.ClearField("external_data")
                tensor.data_location = EXTERNAL
                tensor.external_data.add(key="offset", value=str(number))
