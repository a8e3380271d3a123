"""Shows on a terminal which slow thing is being done. It leaves nothing on the screen, and a pipe gets none of it."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilewright.support.forking import imported

# Drawing takes a millisecond or so, and a step of a bar may take less.
_SECONDS_BETWEEN_STEPS_DRAWN = 0.1


class _Display:
    """Bars, and under them one line of nested activities. No thread redraws it, which would disturb timed runs."""

    def __init__(self) -> None:
        rich_progress = imported("rich.progress")
        console = imported("rich.console").Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self.bars = rich_progress.Progress(
            rich_progress.TextColumn("{task.description}", markup=False),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TaskProgressColumn(),
            rich_progress.TimeRemainingColumn(),
            console=console,
        )
        self.activities: list[str] = []
        self.drawn_at = time.monotonic()
        self.live = imported("rich.live").Live(
            console=console,
            get_renderable=self._content,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            # A command's warnings are printed above the display. Another program's streams are left alone.
            redirect_stderr=_shows_activities.get(),
        )

    def draw(self) -> None:
        self.live.refresh()
        self.drawn_at = time.monotonic()

    def _content(self) -> Any:
        rows = [self.bars] if self.bars.tasks else []
        if self.activities:
            rows.append(": ".join(self.activities))
        return imported("rich.console").Group(*rows)


_shows_activities: ContextVar[bool] = ContextVar("shows_activities", default=False)
_open_display: ContextVar[_Display | None] = ContextVar("open_display", default=None)


@contextmanager
def showing_activities() -> Iterator[None]:
    """Show the calling thread's activities. The commands do this; the library by itself shows only bars."""
    token = _shows_activities.set(True)
    try:
        yield
    finally:
        _shows_activities.reset(token)


@contextmanager
def activity(text: str) -> Iterator[None]:
    """Name what the block does, such as "packing weights"."""
    if not (_shows_activities.get() and _has_terminal()):
        yield
        return
    with _display() as display:
        display.activities.append(_escaped(text))
        try:
            display.draw()
            yield
        finally:
            display.activities.pop()


@contextmanager
def bar(text: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Show a bar of `total` steps, and give the function that advances it by one."""
    if not _has_terminal():
        yield lambda: None
        return
    with _display() as display:
        task = display.bars.add_task(_escaped(text), total=total, completed=done)

        def advance() -> None:
            display.bars.advance(task)
            is_full = display.bars.tasks[-1].finished
            if is_full or time.monotonic() > display.drawn_at + _SECONDS_BETWEEN_STEPS_DRAWN:
                display.draw()

        try:
            display.draw()
            yield advance
        finally:
            display.bars.remove_task(task)


def _escaped(text: str) -> str:
    """A file's name may hold control characters, which a terminal would obey."""
    return repr(text)[1:-1]


def _has_terminal() -> bool:
    return _open_display.get() is not None or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def _display() -> Iterator[_Display]:
    """The display of the enclosing bar or activity, or else a new one that lasts for this block."""
    if display := _open_display.get():
        yield display
        display.draw()
        return
    display = _Display()
    token = _open_display.set(display)
    try:
        with display.live:
            yield display
    finally:
        _open_display.reset(token)
