"""Lets the packed form of large weights be their only copy, by putting a `RecoverableArray` in the place of each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from tilewright.compiler.control_flow import If
from tilewright.compiler.program import Program
from tilewright.compiler.runner import Units
from tilewright.ops.convolution import Convolving
from tilewright.ops.matmul import MatMul
from tilewright.runtime.array import memory_order
from tilewright.runtime.recoverable import RecoverableArray, RecoverableBytes
from tilewright.support.internals import address_of

# Smaller weights are little of any large model's size.
_LEAST_BYTES = 64 << 10


class RecoverableWeights:
    """The large constants that these programs read only as the weights of products.

    Lowering a product needs the values of its weights only to pack them, so a later class of sizes unpacks nothing.
    """

    def __init__(self, programs: Sequence[Program]) -> None:
        self._blocks: dict[tuple[int, int], RecoverableBytes] = {}
        """The blocks, by the address and the size that they had at first."""
        self._stand_ins: dict[int, RecoverableArray] = {}
        """By the `id` of the value, since units share the packed forms of one value."""
        needed = {id(value) for program in programs for value in _read_otherwise(program)}
        for program in programs:
            for value in program.constants.values():
                is_worth_it = value.dtype.kind == "f" and value.nbytes >= _LEAST_BYTES and id(value) not in needed
                if is_worth_it and (data := _gapless_bytes(value)) is not None:
                    block = self._blocks.setdefault((address_of(data), data.nbytes), RecoverableBytes(data))
                    self._stand_ins[id(value)] = RecoverableArray(block, value)

    def block_of(self, value: np.ndarray) -> RecoverableBytes | None:
        """The block that `value` fills, in any shape and order of axes."""
        data = _gapless_bytes(value) if value.nbytes >= _LEAST_BYTES else None
        return None if data is None else self._blocks.get((address_of(data), data.nbytes))

    def for_lowering(self, program: Program) -> Program:
        """One of the programs, with stand-ins for its weights. It can be lowered, but no longer optimised."""
        constants = {tensor: self._stand_ins.get(id(value), value) for tensor, value in program.constants.items()}
        return replace(program, constants=cast(dict[int, np.ndarray], constants))


def make_recoverable(units: Units) -> RecoverableWeights:
    """Put stand-ins into the programs of units that have not been lowered yet."""
    programs = units.scheduled.programs
    weights = RecoverableWeights([unit.program for unit in programs])
    edited = [unit._replace(program=weights.for_lowering(unit.program)) for unit in programs]
    units.scheduled = units.scheduled._replace(programs=edited)
    return weights


class ShelvedProgram:
    """Keeps a program for later, but none of the recoverable `weights` that its constants share memory with."""

    def __init__(self, program: Program, weights: RecoverableWeights) -> None:
        self._program = replace(program, constants={})
        self._constants: dict[int, np.ndarray | RecoverableArray] = {}
        for tensor, value in program.constants.items():
            block = weights.block_of(value)
            self._constants[tensor] = value if block is None else RecoverableArray(block, value)

    def recovered(self) -> Program:
        return replace(self._program, constants={x: np.asarray(value) for x, value in self._constants.items()})


def _read_otherwise(program: Program) -> Iterator[np.ndarray]:
    """The constants that are more than a product's weights. A program with an If is optimised for each branch."""
    has_branches = any(isinstance(node.operator, If) for node in program.nodes)
    for node in program.nodes:
        has_weights = isinstance(node.operator, Convolving | MatMul) and not has_branches
        for number, tensor in enumerate(node.inputs):
            if tensor is not None and tensor in program.constants and not (has_weights and number == 1):
                yield program.constants[tensor]


def _gapless_bytes(value: np.ndarray) -> np.ndarray | None:
    """The memory of an array as bytes, or None if its elements lie apart, repeat or are misaligned."""
    in_order = value.transpose(memory_order(value.shape, value.strides))
    is_gapless = in_order.flags.c_contiguous and value.flags.aligned and value.dtype.isnative
    return in_order.reshape(-1).view(np.uint8) if is_gapless else None
