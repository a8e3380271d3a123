"""The rules for sparse tensors in a graph: which ops take them, and what fits a sparse description."""

import weakref
from typing import Any

import numpy as np

from tilewright.dtypes import numpy_type
from tilewright.errors import InvalidArgumentError, blame
from tilewright.logical_tensor import Encoding, LogicalTensor, Property, agree
from tilewright.op import Op
from tilewright.sparse.weights import expanded, is_sparse

_TRANSPOSE = "StaticTranspose"
_TAKES_WEIGHTS = ("Convolution", "MatMul")
# Packed weights are found by their constant's address, so one sparse tensor must always give the same array.
_dense_forms: "weakref.WeakKeyDictionary[Any, np.ndarray]" = weakref.WeakKeyDictionary()


def transposes_sparse(op: Op) -> bool:
    return op.kind == _TRANSPOSE and any(x.encoding != Encoding.DENSE for x in op.reads)


def objection(op: Op) -> str:
    """Why the op cannot run on tensors of these encodings, if it cannot."""
    tensors = (*op.inputs, *op.outputs)
    if op.kind == _TRANSPOSE:
        found = list(dict.fromkeys(x.encoding for x in tensors if x is not None))
        return f"it keeps its input's encoding, but its tensors are {' and '.join(found)}." if found[1:] else ""
    for number, x in enumerate(tensors):
        if x is None or x.encoding == Encoding.DENSE:
            continue
        if op.kind not in _TAKES_WEIGHTS:
            return f"tensor {x.id} is sparse ({x.encoding}), and this kind of op takes only dense tensors."
        if number != 1 or x.property != Property.CONSTANT:
            return f"tensor {x.id} is sparse ({x.encoding}), which only its weights may be, and only if constant."
    return ""


def check_port(x: LogicalTensor, port: LogicalTensor, *, as_weights: bool) -> None:
    """Refuse `x`, given to compile, if it differs from the graph's `port` in a way that the ops cannot run on."""
    if x.encoding != port.encoding:
        raise InvalidArgumentError(f"Tensor {x.id} is given as {x.encoding}, but the graph says {port.encoding}.")
    if as_weights and x.encoding != Encoding.DENSE and x.property != Property.CONSTANT:
        raise InvalidArgumentError(f"Tensor {x.id} holds sparse weights, so its property must be 'constant'.")


def checked_sparse(tensor: LogicalTensor, value: Any, source: str) -> Any:
    """`value` as our sparse tensor, if it fits `tensor`, the description that `source` names."""
    from tilewright import sparse

    with blame(f"Tensor {tensor.id}"):
        if not is_sparse(value):
            raise InvalidArgumentError(
                f"{source} says {tensor.encoding}, so it needs a sparse tensor, not a {type(value).__name__}."
            )
        x = sparse.convert(value)
        encoding = Encoding.CSR if isinstance(x, sparse.CsrTensor) else Encoding.COO
        if (encoding, x.dtype) != (tensor.encoding, numpy_type(tensor.data_type)) or not agree(tensor.dims, x.shape):
            raise InvalidArgumentError(
                f"the sparse tensor is {encoding} of {x.dtype} with shape {x.shape}, "
                f"but {source} says {tensor.encoding} of {tensor.data_type} with dims {tensor.dims}."
            )
    return x


def dense_form(x: Any) -> np.ndarray:
    """The elements of constant sparse weights."""
    found = _dense_forms.get(x)
    return _dense_forms.setdefault(x, expanded(x)) if found is None else found
