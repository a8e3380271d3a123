"""Runs one partition on torch's tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from statistics import median
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from tilewright.compiler.executable import Executable, Into
from tilewright.compiler.known_values import known_values
from tilewright.compiler.passes import optimise
from tilewright.compiler.program import Program
from tilewright.frontends.torch.call import TorchSize, evaluated, symbols_in
from tilewright.frontends.torch.importer import Imported
from tilewright.graph.partition import Partition
from tilewright.logical_tensor import Property
from tilewright.ops import KINDS
from tilewright.ops.convolution import Convolving
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.normalisation import BatchNormInference
from tilewright.runtime.step import Step
from tilewright.runtime.threads import resolve_threads
from tilewright.runtime.workspace import Workspaces
from tilewright.torch.options import Options
from tilewright.torch.recording import recorded_steps
from tilewright.torch.recycling import recycler
from tilewright.torch.tensors import Layout, shared_array
from tilewright.torch.weights import WatchedWeights, module_store

# The ops that fold or pack every input but their first.
_PACKING = (Convolving, MatMul, BatchNormInference)
_SCALING = (KINDS["Multiply"], KINDS["Divide"])
_MOST_SIZES = 64
_TIMED_RUNS = 5


class TorchPartition:
    """A compiled partition. `run` takes the values of the FX nodes in `arguments`, and gives the `results`' values.

    In a training step, `private` has the layouts of the results that only kernels read. Otherwise it is None.
    """

    def __init__(
        self,
        partition: Partition,
        imported: Imported,
        parameters: Collection[fx.Node],
        private: Mapping[fx.Node, Layout] | None,
        options: Options,
        workspaces: Workspaces,
    ) -> None:
        ports = [x.id for x in partition.input_ports]
        # An op's result that nothing reads has no node.
        outputs = [x.id for x in partition.output_ports if x.id in imported.nodes]
        literals = {x: imported.constants[x] for x in ports if x in imported.constants}
        program = Program.of(partition.ops, (), outputs, literals)
        lasting = [x.id for x in partition.input_ports if x.property == Property.CONSTANT]
        packable = _weight_sources(program, lasting, [x for x in lasting if imported.nodes.get(x) in parameters])
        self._weights = [x for x in ports if x in packable and x in imported.nodes]
        variables = [x for x in ports if x not in packable and x in imported.nodes]
        size_lists = {x: imported.size_lists[x] for x in ports if x in imported.size_lists}
        stated = {x: _stated_shape(imported.nodes[x].meta["val"]) for x in variables}
        self._program = replace(program, inputs=(*variables, *size_lists), stated_shapes=stated)
        laid_out = () if private is None else variables
        self._make = partial(Executable, pinned=list(size_lists), laid_out=laid_out, workspaces=workspaces)
        self._settings = options.settings

        self.results = [imported.nodes[x] for x in outputs]
        private = private or {}
        layouts = [private.get(node) or Layout.of(node.meta["val"]) for node in self.results]
        self._allocators = [recycler.empty if node in private else Layout.empty for node in self.results]
        used = symbols_in([size for sizes in (*size_lists.values(), *sum(layouts, ())) for size in sizes])
        symbols = [symbol for symbol in imported.symbols if symbol in used]
        self.arguments = [imported.nodes[x] for x in (*self._weights, *variables)]
        self.arguments += [imported.symbols[symbol] for symbol in symbols]
        self._first_symbol = len(self._weights) + len(variables)
        self._sizes = lru_cache(_MOST_SIZES)(partial(_bind, symbols, list(size_lists.values()), layouts))
        self._layouts = layouts
        self._store = module_store()
        self._new_entry = partial(WatchedWeights, pack=self._pack, frozen=options.frozen, workspaces=workspaces)
        self._weightless = None if self._weights else self._pack([])

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        weights = arguments[: len(self._weights)]
        variables = arguments[len(self._weights) : self._first_symbol]
        packed = self._weightless or self._store.find(weights, self._new_entry).packed
        size_lists, layouts = self._sizes(*arguments[self._first_symbol :])
        results = {number: self._allocators[number](layouts[number]) for number in packed.computed}
        if results:
            inputs = [*map(shared_array, variables), *size_lists]
            into = Into([shared_array(x) for x in results.values()])
            threads = torch.get_num_threads()
            if (executable := packed.executables.get(threads)) is None:
                settings = replace(self._settings, threads=resolve_threads(threads))
                executable = packed.executables[threads] = self._make(packed.program, settings)
            executable.run(inputs, into)
            if (steps := recorded_steps()) is not None:
                steps += _timed_steps(executable, inputs, into)
        # Lazy clones copy on write. A pruned model returns every masked weight in every call, and few are ever read.
        results |= {number: torch._lazy_clone(x) for number, x in packed.folded.items()}
        return [results[number] for number in range(len(layouts))]

    def _pack(self, weights: Sequence[torch.Tensor]) -> "_Packed":
        constants = {**self._program.constants, **dict(zip(self._weights, map(shared_array, weights)))}
        return _Packed(optimise(replace(self._program, constants=constants), self._settings.exact), self._layouts)


class _Packed:
    """A partition with one module's weights folded in. It holds none of torch's memory."""

    def __init__(self, program: Program, layouts: Sequence[Layout]) -> None:
        self.folded: dict[int, torch.Tensor] = {}
        """The results that depend only on the weights, by number."""
        for number, (tensor, layout) in enumerate(zip(program.outputs, layouts)):
            if tensor in program.constants and not symbols_in([*layout.shape, *layout.strides]):
                with torch.inference_mode(False):
                    self.folded[number] = layout.bound({}).empty()
                shared_array(self.folded[number])[...] = program.constants[tensor]
        self.computed = [number for number in range(len(layouts)) if number not in self.folded]
        program = replace(program, outputs=tuple(program.outputs[number] for number in self.computed)).pruned()
        own = {tensor: x if x.flags.owndata else x.copy("K") for tensor, x in program.constants.items()}
        self.program = replace(program, constants=own)
        self.executables: dict[int, Executable] = {}
        """An executable for each number of threads."""


def _stated_shape(example: torch.Tensor) -> tuple[int | None, ...]:
    return tuple(size if isinstance(size, int) else None for size in Layout.of(example).shape)


def _timed_steps(executable: Executable, inputs: Sequence[np.ndarray], into: Into) -> list[Step]:
    """The steps with their median times. Unlike the model around it, a partition can run again with no effect."""
    rounds = [dict[int, float]() for _ in range(_TIMED_RUNS)]
    for seconds in rounds:
        steps = executable.traced(inputs, seconds, into)[1]
    return [replace(step, seconds=median(each.get(id(step), 0.0) for each in rounds)) for step in steps]


def _weight_sources(program: Program, lasting: Collection[int], parameters: Collection[int]) -> set[int]:
    """The tensors that become constants: those that weights and the factors of a product's result are made from.

    Other buffers, such as a running state or a mask, are read in each call, because an edit of a constant is costly.
    """
    from_lasting = known_values(program, lasting, with_shapes=False)
    from_parameters = known_values(program, parameters, with_shapes=False)
    after_products = _after_products(program)
    wanted: set[int] = set()
    for node in reversed(program.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
        elif isinstance(node.operator, _PACKING):
            wanted.update(from_lasting.intersection(node.reads[1:]))
        elif isinstance(node.operator, _SCALING) and not after_products.isdisjoint(node.reads):
            # A product flushes subnormals, so its epilogue takes only a constant factor, such as a layer scale.
            wanted.update(from_parameters.intersection(node.reads))
    return wanted


def _after_products(program: Program) -> set[int]:
    """The results of products, and what elementwise ops and views make of those results."""
    tensors: set[int] = set()
    for node in program.nodes:
        follows = isinstance(node.operator, Elementwise | Reshaping | StaticTranspose)
        if isinstance(node.operator, Convolving | MatMul) or (follows and not tensors.isdisjoint(node.reads)):
            tensors.update(node.outputs)
    return tensors


def _bind(
    symbols: Sequence[sympy.Symbol], size_lists: Sequence[Sequence[TorchSize]], layouts: Sequence[Layout], *values: int
) -> tuple[list[np.ndarray], list[Layout]]:
    numbers: Mapping[sympy.Symbol, int] = dict(zip(symbols, values))
    return [np.array(evaluated(x, numbers), np.int64) for x in size_lists], [x.bound(numbers) for x in layouts]
