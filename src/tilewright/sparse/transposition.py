"""The transpose and its gradient, for our tensors and for those of other libraries."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tilewright.errors import InvalidArgumentError
from tilewright.sparse import foreign, native
from tilewright.sparse.checks import as_permutation, as_values, inverse_of
from tilewright.sparse.formats import entry_index
from tilewright.sparse.ordering import permute, permute_dense_axes, positions
from tilewright.sparse.tensors import CooTensor, SparseTensor

AnyTensor = TypeVar("AnyTensor")


def transpose(
    x: AnyTensor, perm: Sequence[int] | None = None, *, sort: bool = True, threads: int | None = None
) -> AnyTensor:
    """A tensor of the same kind and format as `x`, whose axis i is axis `perm[i]` of `x`. None reverses the axes.

    Its entries are sorted stably in row-major order, unless `sort` is false and the format is COO.
    """
    if isinstance(x, SparseTensor):
        return permute(x, as_permutation(perm, x.ndim, x.sparse_dims), threads, sort)
    return foreign.bridge_for(x).transpose(x, perm, sort, threads)


def transpose_grad(dy: AnyTensor, perm: Sequence[int] | None, *, threads: int | None = None) -> AnyTensor:
    """The gradient of `transpose(x, perm)` for the sparse upstream gradient `dy`."""
    if not isinstance(dy, SparseTensor):
        foreign.bridge_for(dy)
    tensor: Any = dy
    # An error must name the caller's perm, not its inverse.
    axes = as_permutation(perm, len(tensor.shape), dy.sparse_dims if isinstance(dy, SparseTensor) else None)
    return transpose(dy, inverse_of(axes), threads=threads)


class TransposePlan:
    """The index work of `transpose(x, perm)`, done once for the pattern of `x`."""

    def __init__(self, x: Any, perm: Sequence[int] | None = None, *, threads: int | None = None) -> None:
        x = foreign.convert(x)
        self.perm = as_permutation(perm, x.ndim, x.sparse_dims)
        self._threads = threads
        self._values_shape = x.values.shape
        sparse_dims = x.sparse_dims
        numbered = x._replaced(values=positions(x.nnz), shape=x.shape[:sparse_dims])
        pattern = permute(numbered, self.perm[:sparse_dims], threads)
        self._order = pattern.values
        shape = tuple(x.shape[axis] for axis in self.perm)
        self.result: Any = pattern._replaced(values=self.forward(x.values), shape=shape)
        """The transpose of `x`. For other values, the transpose is `result.with_values(plan.forward(values))`."""
        self._entries: CooTensor | None = None

    def forward(self, values: ArrayLike) -> Any:
        """The result's values, given values in the order in which `x` stores its own.

        A torch tensor gives a torch tensor, under autograd.
        """
        array = _as_array_or_tensor(values, "values")
        if (shape := tuple(array.shape)) != self._values_shape:
            raise InvalidArgumentError(f"values has shape {shape}, but the plan is for {self._values_shape}.")
        return self._move(array, inverse=False)

    def backward(self, gradient: ArrayLike) -> Any:
        """The gradient of the values of `x`, from the gradient of either the result's values or the dense result.

        If the values and the dense result have one shape, `gradient` is taken to belong to the values.
        """
        array = _as_array_or_tensor(gradient, "gradient")
        result = self.result
        if (shape := tuple(array.shape)) != result.values.shape:
            if shape != result.shape:
                raise InvalidArgumentError(
                    f"gradient has shape {shape}, but must have that of the result's values,"
                    f" {result.values.shape}, or that of the dense result, {result.shape}."
                )
            entries = self._entries = self._entries or result.to_coo()
            array = array[np.newaxis][entry_index(entries)]
        return self._move(array, inverse=True)

    def _move(self, values: Any, inverse: bool) -> Any:
        if foreign.is_torch_tensor(values):
            return foreign.bridge("torch").move_values(values, self._order, self.perm, inverse, self._threads)
        values = permute_dense_axes(values, inverse_of(self.perm) if inverse else self.perm)
        return native.move_rows(values, self._order, native.threads_for(len(values), self._threads), inverse=inverse)


def _as_array_or_tensor(values: Any, name: str) -> Any:
    if not foreign.is_torch_tensor(values):
        return as_values(values, name)
    if str(values.layout) != "torch.strided":
        raise InvalidArgumentError(f"{name} is sparse, but must be a dense tensor, such as x.values().")
    return values
