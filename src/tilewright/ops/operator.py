"""What the graph needs from each kind of op."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast, dataclass_transform

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.op import Op
from tilewright.ops.attributes import checked_attributes
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import settled
from tilewright.support import forking

KINDS: dict[str, type["Operator"]] = {}
_undeclared: set[type] = set()
"""The operators with fields of their own that are not dataclasses yet."""
PUBLIC_KINDS: set[str] = set()
"""oneDNN's kinds, which the graph API takes. The others serve the front ends, and may change."""


def internal(default: Any) -> Any:
    """The default of an attribute that only the front ends may set, on a public kind."""
    return field(default=default, metadata={"internal": True})


class Spec(NamedTuple):
    """What is known about a tensor when a plan is made."""

    dtype: np.dtype
    shape: Shape
    value: np.ndarray | None = None
    """The elements, if they are known. With open sizes among them, this is an array of objects."""

    @classmethod
    def of(cls, value: np.ndarray) -> "Spec":
        return cls(value.dtype, value.shape, value)

    @classmethod
    def of_sizes(cls, sizes: Sequence[Any], shape: Shape, dtype: np.dtype) -> "Spec":
        """A known tensor whose elements, in row-major order, may be open sizes."""
        sizes = [settled(size) for size in sizes]
        is_plain = all(isinstance(size, int | float) for size in sizes)
        return cls(dtype, shape, np.fromiter(sizes, dtype if is_plain else object, len(sizes)).reshape(shape))

    @classmethod
    def of_array(cls, array: Array) -> "Spec":
        """The spec of one of an operator's `value_inputs`, from the array that `lower` is given."""
        return cls.of_sizes(array.tolist(), array.shape, array.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)


class Site(Protocol):
    """The place in a plan where an op is being lowered."""

    planner: Planner
    specs: Sequence[Spec]
    """The spec of each output, with the epilogue applied."""
    epilogue: Epilogue
    """What an op that `takes_epilogue` has to apply to its result."""

    def output(self, order: Sequence[int] | None = None, *, gaps: bool = False, number: int = 0) -> Array:
        """Memory for an output, with its axes in `order`. With `gaps`, its innermost rows may lie apart."""

    def joined(self, order: Sequence[int]) -> Array:
        """Memory for the output: any array that earlier ops have begun to fill, or else a new one in `order`."""


class Link(Protocol):
    """One op of a chain, in which each op's result is the next one's first input, and is read by no other."""

    operator: "Operator"
    inputs: Sequence[Spec | None]
    result: Spec
    """The spec of the op's result, with the epilogue applied."""

    def array(self, number: int) -> Array | None:
        """An input, or None if it is left out. Only the first link's first input has an array."""

    def epilogue(self) -> Epilogue:
        """The elementwise work that follows the op. Ask for it only when lowering."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Operator:
    """A kind of op, with its attributes as fields. `class Name(Operator, kind="Name")` enters it in `KINDS`.

    The methods take one argument for each input, with None for one that is left out. They return the one output, or a
    list. An operator needs `infer`, and at least one of `lower` and `evaluate`.
    """

    takes_epilogue: ClassVar[bool] = False
    """Whether the op can apply the elementwise ops that follow it before it stores its result."""
    value_inputs: ClassVar[tuple[int, ...]] = ()
    """The inputs whose values `infer` reads."""
    size_inputs: ClassVar[tuple[int, ...]] = ()
    """The `value_inputs` whose integers may be open sizes. Sizes in the other `value_inputs` are pinned."""
    longest_chain: ClassVar[int] = 1
    """The most ops that run as one step, starting with this one. Above 1, see `chain_length` and `lower_chain`."""

    is_dynamic: ClassVar[bool] = False
    """Whether the outputs' shapes depend on the data. Such an op runs between plans, and `infer` only checks."""
    keeps_first_shape: ClassVar[bool] = False
    """Whether its result has its first input's shape, whatever the sizes of the others."""
    is_random: ClassVar[bool] = False
    """Whether each run gives other values, so that the op is never folded."""

    infer: ClassVar[Callable[..., Any]]
    """Gives the outputs' specs from the inputs' specs, and refuses all that `lower` and `evaluate` cannot handle."""
    lower: ClassVar[Callable[..., Any]]
    """Gives the output arrays, which may be views, from a `Site` and the inputs. An op without it is a host step."""
    evaluate: ClassVar[Callable[..., Any]]
    """Computes the op in NumPy, for folding constants and for host steps."""
    largest_count: ClassVar[Callable[..., int]]
    """For an op whose last output is a count that the data sets: its bound, from the inputs' specs."""

    def __init_subclass__(cls, kind: str | None = None, public: bool = False) -> None:
        if inspect.get_annotations(cls) or Operator in cls.__bases__:
            _undeclared.add(cls)
        if kind is not None:
            KINDS[kind] = cls
            if public:
                PUBLIC_KINDS.add(kind)

    def __new__(cls, **attributes: Any) -> Self:
        cls.attribute_fields()
        return super().__new__(cls)

    @classmethod
    @cache
    def attribute_fields(cls) -> tuple[Field, ...]:
        """The op's attributes. The first call makes the class a dataclass: all at once would slow a start by 10%."""
        with forking.lock:
            for base in reversed(cls.__mro__):
                if base in _undeclared:
                    dataclass(frozen=True, kw_only=True, eq=False, repr=False)(base)
                    _undeclared.remove(base)
        return fields(cast(Any, cls))

    @classmethod
    @cache
    def arity(cls) -> tuple[int, float]:
        """The least and the greatest number of inputs."""
        parameters = list(inspect.signature(cls.infer).parameters.values())[1:]
        named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]
        least = sum(parameter.default is parameter.empty for parameter in named)
        return least, len(named) if named == parameters else np.inf

    def output_count(self) -> int:
        """The greatest number of outputs. An op may leave out the last ones."""
        return 1

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        """The rank that each input must have beside the `ranks` that are known, or None where it may have several."""
        return ranks

    def chain_length(self, planner: Planner, links: Sequence[Link]) -> int:
        """How many of `links`, of which this op is the first, are best run as one step."""
        return 1

    def lower_chain(self, site: Site, links: Sequence[Link]) -> Array:
        """Run the ops that `chain_length` accepted, and give the result of the last."""
        raise NotImplementedError


def as_list(result: Any) -> list[Any]:
    """What one of an operator's methods returned, with one entry for each output."""
    return result if type(result) is list else [result]


def operator_for(op: Op) -> Operator:
    """The operator that runs `op`, whose attributes and numbers of tensors it checks."""
    if op.kind not in KINDS:
        raise UnsupportedError("Tilewright cannot run this kind of op.")
    kind = KINDS[op.kind]
    operator = kind(**checked_attributes(kind, op.attributes))
    least, most = kind.arity()
    if not least <= len(op.inputs) <= most:
        span = f"at least {least}" if most == np.inf else f"{least} to {most}"
        allowed = least if least == most else span
        raise InvalidArgumentError(f"it has {len(op.inputs)} inputs, but takes {allowed}.")
    if None in op.inputs[: least if most != np.inf else None]:
        raise InvalidArgumentError(f"input {op.inputs.index(None)} is missing.")
    if not 1 <= len(op.outputs) <= operator.output_count():
        raise InvalidArgumentError(f"it has {len(op.outputs)} outputs, but gives {operator.output_count()}.")
    return operator
