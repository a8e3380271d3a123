"""`map_tiles`: checks its arguments, and makes one Dask task for each tile."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from tilewright.compiler.runner import Runner
from tilewright.dask.fixed_files import open_program, stated_input
from tilewright.dask.grid import Grid, plan_grid
from tilewright.dask.parcel import Parcel
from tilewright.dask.source import Source
from tilewright.dtypes import narrowed, widened
from tilewright.errors import InvalidArgumentError, blame
from tilewright.model import Model, program_of
from tilewright.ops.operator import Spec


def map_tiles(model: Model, array: da.Array, *, tile: int | Sequence[int] | None = None) -> da.Array:
    """The model's output for a Dask array of batch, channels and 1 to 3 sizes, as a lazy array of a chunk a tile.

    The result equals that of one run on the whole array. `tile` is the side of a tile in input pixels, without its
    halo, or one side for each axis. A model with an op that is not local raises `UnsupportedError`.
    """
    _check_arguments(model, array)
    sides = None if tile is None else _sides(tile, array.ndim - 2)
    given = Spec(widened(np.empty(0, array.dtype)).dtype, array.shape)
    with blame("Cannot tile the model"):
        grid = plan_grid(open_program(model), given, stated_input(model), sides)
    return _tiled(Parcel.of(model), array, grid, model.outputs[0].dtype or grid.out.dtype)


def _tiled(parcel: Parcel, array: da.Array, grid: Grid, dtype: np.dtype) -> da.Array:
    chunks: list[tuple[int, ...]] = [(size,) for size in grid.out.shape]
    for axis, cuts in zip(grid.out_axes, grid.cuts):
        chunks[axis] = tuple(len(cut.keep) for cut in cuts)
    name = f"map_tiles-{tokenize(parcel.name, array.name, chunks)}"
    model_key = f"model-{parcel.name}"
    source = Source(array)
    tasks = {}
    for index in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        cuts = [each[index[axis]] for axis, each in zip(grid.out_axes, grid.cuts)]
        box = [cut.read for cut in cuts]
        keep = [slice(None)] * len(chunks)
        box.insert(1, range(array.shape[1]))
        for axis, cut in zip(grid.out_axes, cuts):
            keep[axis] = slice(cut.keep.start, cut.keep.stop)
        key = (name, *index)
        tasks[key] = Task(key, _run_tile, TaskRef(model_key), source.task(box), tuple(keep), dtype)
    layer: dict[Any, Any] = {model_key: DataNode(model_key, parcel), **source.nodes, **tasks}
    graph = HighLevelGraph.from_collections(name, layer, source.dependencies)
    return da.Array(graph, name, tuple(chunks), meta=np.empty((0,) * len(chunks), dtype))


def _run_tile(parcel: Parcel, pixels: np.ndarray, keep: tuple[slice, ...], dtype: np.dtype) -> np.ndarray:
    (result,) = parcel.opened(_runner).run([widened(pixels)])
    # A view would keep the halo alive, and hide its size from Dask.
    return narrowed(result[keep].copy(), dtype)


def _runner(model: Model) -> Runner:
    return Runner.of(open_program(model), program_of(model)[1])


def _check_arguments(model: Model, array: da.Array) -> None:
    if not isinstance(model, Model):
        raise InvalidArgumentError(f"map_tiles takes a model from tilewright.load, not a {type(model).__name__}.")
    if not isinstance(array, da.Array):
        raise InvalidArgumentError(
            f"map_tiles takes a Dask array, not a {type(array).__name__}. See dask.array.from_zarr and from_array."
        )
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise InvalidArgumentError(
            f"map_tiles needs one input and one output, but the model is {model!r}. "
            "tilewright.load(..., outputs=[name]) picks one output."
        )
    (info,) = model.inputs
    if not 3 <= array.ndim <= 5 or info.shape is not None and len(info.shape) != array.ndim:
        raise InvalidArgumentError(
            f"The array has shape {array.shape}, but needs a batch, channels and 1 to 3 sizes, as many as the input "
            f"{info.name!r} of shape {info.shape} has. array[None] adds an axis in front."
        )
    # An unknown size is NaN.
    if not all(size > 0 for size in array.shape):
        raise InvalidArgumentError(f"The array has shape {array.shape}, but every size must be known and above 0.")
    if info.shape is not None and type(info.shape[1]) is int and info.shape[1] != array.shape[1]:
        raise InvalidArgumentError(
            f"The array has shape {array.shape}, but the input {info.name!r} of shape {info.shape} takes "
            f"{info.shape[1]} channels on axis 1."
        )
    if info.dtype is not None and array.dtype != info.dtype:
        raise InvalidArgumentError(
            f"The array has dtype {array.dtype}, but the model takes {info.dtype}: use array.astype('{info.dtype}')."
        )


def _is_positive_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


def _sides(tile: Any, rank: int) -> list[int]:
    sides = list(tile) if isinstance(tile, Sequence) else [tile] * rank
    if len(sides) != rank or not all(map(_is_positive_integer, sides)):
        raise InvalidArgumentError(f"tile is {tile!r}, but must be a positive integer, or {rank}: one for each axis.")
    return list(map(operator.index, sides))
