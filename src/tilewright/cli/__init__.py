"""The `tilewright` command: its subcommands, and the modules that they share."""

import importlib
import sys
from collections.abc import Iterable, Sequence

import typer

from tilewright.cli.terminal import escape_unencodable_output, report_errors
from tilewright.support import progress

# By a command's name, which is also its module's, the function that runs it.
_COMMANDS = {
    "run": "run",
    "compile": "compile_model",
    "export": "export",
    "check": "check",
    "bench": "bench",
    "explain": "explain",
    "conv": "conv",
    "transpose": "transpose",
    "warm": "warm",
    "info": "info",
    "exec": "execute",
}


def application(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    """The `tilewright` command, with the named subcommands."""
    # With no markup mode, help and usage errors are plain text, and print without importing rich.
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

    @app.callback()
    def tilewright() -> None:
        """Run convolutional networks on CPUs."""

    for name in names:
        module = importlib.import_module(f"{__name__}.commands.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(getattr(module, _COMMANDS[name]))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    escape_unencodable_output()
    first = (sys.argv[1:] if arguments is None else arguments)[:1]
    # Only the command that is run is imported. Together they would import the whole compiler.
    app = application([name for name in first if name in _COMMANDS] or _COMMANDS)
    with report_errors(), progress.showing_activities():
        # On Windows, Typer would expand *, ~ and %NAME% even inside quotes, also in the arguments of exec's program.
        app(arguments, prog_name="tilewright", windows_expand_args=False)
