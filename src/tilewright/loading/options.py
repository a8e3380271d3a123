"""The keywords of `tw.load`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.errors import InvalidArgumentError
from tilewright.runtime.planner import Settings
from tilewright.runtime.threads import resolve_threads


class Options(NamedTuple):
    """The keywords of `load`, as they were given. So a pickled model takes its default threads where it arrives."""

    threads: int | None
    exact: bool
    tune: bool
    outputs: list[str] | None

    @classmethod
    def checked(
        cls, threads: int | None, exact: bool = False, tune: bool = False, outputs: Sequence[str] | None = None
    ) -> "Options":
        count, names = resolve_threads(threads), None
        if outputs is not None:
            names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else []
            if not names or not all(isinstance(name, str) for name in names):
                raise InvalidArgumentError(f"outputs is {outputs!r}, but must be a list of one or more names.")
        return cls(None if threads is None else count, bool(exact), bool(tune), names)

    def settings(self) -> Settings:
        return Settings(resolve_threads(self.threads), self.exact, self.tune)
