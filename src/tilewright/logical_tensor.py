"""A tensor's description, without its data."""

from dataclasses import dataclass

from tilewright.dtypes import DataType


@dataclass(frozen=True)
class LogicalTensor:
    """An op's output feeds every op that has an input of the same `id`. None stands for an unknown rank or dim."""

    id: int
    data_type: str = DataType.UNDEF
    dims: tuple[int | None, ...] | None = None
