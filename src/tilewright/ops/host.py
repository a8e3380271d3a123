"""An op that runs in NumPy, as a record that a file can store."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import blame
from tilewright.ops.containers import Interpreted
from tilewright.ops.operator import Operator, Spec, as_list


@dataclass(frozen=True, eq=False)
class HostOp:
    operator: Operator
    subject: str
    """What an error is blamed on."""
    inputs: tuple[int | np.ndarray | None, ...]
    """For each input: its position among the arrays of a call, or its constant value, or None if it is left out."""

    def __call__(self, *arrays: np.ndarray) -> None:
        """Run as a part of a template. The inputs come first in `arrays`, and then the outputs, which it writes."""
        with blame(self.subject):
            results = self.operator.evaluate(*self.operands(arrays))
        given = sum(source is not None for source in self.inputs)
        for out, result in zip(arrays[given:], as_list(results)):
            out[...] = result

    def results(self, given: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run between two units, where nothing has checked the inputs yet."""
        operator = self.operator
        operands = self.operands(given)
        with blame(self.subject), np.errstate(all="ignore"):
            operator.infer(*(None if x is None else Spec.of(x) for x in operands))
            return as_list((operator.execute if isinstance(operator, Interpreted) else operator.evaluate)(*operands))

    def operands(self, given: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        return [given[source] if isinstance(source, int) else source for source in self.inputs]
