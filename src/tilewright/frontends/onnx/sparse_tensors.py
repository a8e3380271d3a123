"""ONNX's sparse tensors as NumPy arrays. The compiler finds their zeros again, as in any other weights."""

import math

import numpy as np

from tilewright.errors import InvalidArgumentError, blame
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.storage import Storage
from tilewright.frontends.onnx.tensors import decode
from tilewright.sparse.weights import check_expandable


def decode_sparse(tensor: Message, storage: Storage) -> np.ndarray:
    """The tensor as a dense array. Its indices are [entry] into the flattened tensor, or [entry, axis]."""
    values = decode(tensor.values, storage)
    shape = tuple(tensor.dims)
    with blame(f"sparse tensor {tensor.values.name!r}"):
        if min(shape, default=0) < 0 or len(shape) > 32:
            raise InvalidArgumentError(f"its shape is {shape}.")
        check_expandable(shape, storage.sparse_elements)
        storage.sparse_elements += math.prod(shape)
        indices = decode(tensor.indices, storage) if tensor.HasField("indices") else np.zeros(0, np.int64)
        entries = values.size
        if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in ((entries,), (entries, len(shape))):
            raise InvalidArgumentError(
                f"its values have shape {values.shape}, and its indices are {indices.dtype} of shape {indices.shape}, "
                f"but n values need integers of shape (n,) or (n, {len(shape)})."
            )
        limits = shape if indices.ndim == 2 else (math.prod(shape),)
        rows = indices.reshape(entries, len(limits)).astype(np.int64)
        outside = indices[((rows < 0) | (rows >= limits)).any(axis=1)]
        if len(outside):
            raise InvalidArgumentError(f"the index {outside[0].tolist()} is outside its shape {shape}.")
        flat = rows @ np.array([math.prod(limits[axis + 1 :]) for axis in range(len(limits))], np.int64)
        if (np.diff(flat) <= 0).any() and len(np.unique(flat)) < entries:
            raise InvalidArgumentError("it lists an index twice.")
        dense = np.zeros(math.prod(shape), values.dtype)
        dense[flat] = values
        return dense.reshape(shape)
