"""The changes that a session's options make to a model before it is loaded."""

import random
from collections.abc import Mapping

import numpy as np

from tilewright.errors import InvalidArgumentError, blame
from tilewright.frontends.onnx.files import Message, all_parts
from tilewright.frontends.onnx.storage import Storage, external_tensors
from tilewright.frontends.onnx.tensors import element_type, raw_bytes, raw_size
from tilewright.onnxruntime import environment
from tilewright.onnxruntime.options import SessionOptions
from tilewright.support.internals import onnx_messages

_RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def apply_options(model: Message, options: SessionOptions) -> None:
    _fix_free_dimensions(model, options)
    _replace_initializers(model, options._initializers)
    if options._files:
        _embed_files(model, options._files)
    if (seed := environment.seed) is not None:
        _seed_random_ops(model, seed)


def embed_external_data(model: Message, storage: Storage) -> None:
    """Make the model whole, so that it can be saved in any folder."""
    for tensor in external_tensors(model):
        with blame(f"tensor {tensor.name!r}"):
            _set_data(tensor, bytes(raw_bytes(tensor, storage)))


def _fix_free_dimensions(model: Message, options: SessionOptions) -> None:
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            size = options._sizes_by_name.get(dim.dim_param, options._sizes_by_denotation.get(dim.denotation.lower()))
            if size is not None and not dim.HasField("dim_value"):
                dim.dim_value = size


def _replace_initializers(model: Message, arrays: Mapping[str, np.ndarray]) -> None:
    """Replace weights by the arrays of their names. Others are ignored: the options may serve several models."""
    for tensor in model.graph.initializer if arrays else ():
        if (array := arrays.get(tensor.name)) is None:
            continue
        dtype = element_type(tensor.data_type)
        shape = tuple(tensor.dims)
        if (array.dtype, array.shape) != (dtype, shape):
            raise InvalidArgumentError(
                f"the initializer {tensor.name!r} is {dtype} of shape {shape}, "
                f"but the options give {array.dtype} of shape {array.shape}."
            )
        _set_data(tensor, array.tobytes())


def _embed_files(model: Message, files: Mapping[str, memoryview]) -> None:
    for tensor in external_tensors(model):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if (file := files.get(str(entries.get("location", "")).removeprefix("./"))) is None:
            continue
        offset = entries.get("offset", "0")
        if not isinstance(offset, str) or not offset.isdecimal():
            raise InvalidArgumentError(f"tensor {tensor.name!r}: its external data is described as {entries}.")
        with blame(f"tensor {tensor.name!r}"):
            size = raw_size(tensor)
        # Data that is cut short is refused when the tensor is decoded.
        _set_data(tensor, bytes(file[int(offset) : int(offset) + size]))


def _seed_random_ops(model: Message, seed: int) -> None:
    """Give each random op that has no seed its own, so that two such ops draw different numbers."""
    seeds = random.Random(seed)
    for node in all_parts(model, "NodeProto"):
        if node.op_type in _RANDOM_OPS and all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.add(name="seed", type=onnx_messages().AttributeProto.FLOAT, f=seeds.randrange(1 << 24))


def _set_data(tensor: Message, data: bytes) -> None:
    header = {"name": tensor.name, "data_type": tensor.data_type, "dims": list(tensor.dims)}
    tensor.CopyFrom(type(tensor)(**header, raw_data=data))
