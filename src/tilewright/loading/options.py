"""The keywords of `tw.load`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.errors import InvalidArgumentError
from tilewright.runtime.precision import Precision, checked_precision
from tilewright.runtime.settings import Settings
from tilewright.runtime.threads import resolve_threads


class Options(NamedTuple):
    """The keywords of `load`, with defaults left open, so that a pickled model counts the cores where it is loaded."""

    threads: int | None
    exact: bool
    tune: bool
    outputs: list[str] | None
    precision: Precision | None = None
    """None stands for the precision that a `.tw` file was saved with, or else "float32"."""

    @classmethod
    def checked(
        cls,
        threads: int | None,
        exact: bool = False,
        tune: bool = False,
        outputs: Sequence[str] | None = None,
        precision: str | None = None,
    ) -> "Options":
        count = resolve_threads(threads)
        names = None
        if outputs is not None:
            names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
            if not names or not all(isinstance(name, str) for name in names):
                raise InvalidArgumentError(f"outputs is {outputs!r}, but must be a list of one or more names.")
        asked = None if precision is None else checked_precision(precision, bool(exact))
        return cls(None if threads is None else count, bool(exact), bool(tune), names, asked)

    def with_defaults_from(self, recorded: "Options") -> "Options":
        """The options that the caller asked for, and for the rest the ones that a `.tw` file recorded."""
        # Exact and fast exclude each other, so the one that is asked for overrides the other.
        exact = self.exact or (recorded.exact and self.precision != "fast")
        precision = self.precision or (None if exact else recorded.precision) or "float32"
        return Options(self.threads, exact, self.tune or recorded.tune, self.outputs or recorded.outputs, precision)

    def settings(self) -> Settings:
        return Settings(resolve_threads(self.threads), self.exact, self.tune, precision=self.precision or "float32")

    def deciding_results(self) -> dict[str, Any]:
        """The options that can change a result, by name. The thread count cannot."""
        return {
            "exact": self.exact,
            "tune": self.tune,
            "outputs": self.outputs,
            "precision": self.precision or "float32",
        }
