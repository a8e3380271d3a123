"""One line on the terminal that says what a command is busy with. It leaves nothing behind, and a pipe gets none."""

import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.cli.terminal import printable
from tilewright.support import progress


class _StatusLine:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._width = 0

    def __call__(self, activities: tuple[str, ...]) -> None:
        text = f"[{time.monotonic() - self._started:.1f} s] {': '.join(activities)}" if activities else ""
        # A line that wrapped could not be overwritten.
        text = printable(text.replace("\n", " "), sys.stderr.encoding)[: shutil.get_terminal_size().columns - 1]
        # Spaces erase the old text. Not every console obeys the escape code for that.
        sys.stderr.write(f"\r{text.ljust(self._width)}\r")
        sys.stderr.flush()
        self._width = len(text)


@contextmanager
def showing_progress() -> Iterator[None]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    with progress.listening(_StatusLine()):
        yield
