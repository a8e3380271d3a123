"""The `tilewright` command: its subcommands, and the modules that they share."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from tilewright.cli.terminal import escape_unencodable_output, report_errors
from tilewright.support import progress
from tilewright.support.version import VERSION

# By a command's name, which is also its module's, the function that runs it.
_COMMANDS = {
    "run": "run",
    "compile": "compile_model",
    "export": "export",
    "check": "check",
    "bench": "bench",
    "compare": "compare",
    "quantize": "quantize",
    "explain": "explain",
    "conv": "conv",
    "transpose": "transpose",
    "warm": "warm",
    "info": "info",
    "exec": "execute",
}


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tilewright {VERSION}")
        raise typer.Exit()


_Version = Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")]


def application(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    """The `tilewright` command, with the named subcommands."""
    # With no markup mode, help and usage errors are plain text, and print without importing rich.
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

    @app.callback()
    def tilewright(version: _Version = False) -> None:
        """Run convolutional networks on CPUs."""

    for name in names:
        module = importlib.import_module(f"{__name__}.commands.{name}")
        command = getattr(module, _COMMANDS[name])
        # A summary that is given is wrapped. One that is taken from the docstring would be cut off.
        summary = command.__doc__ and command.__doc__.partition("\n")[0]
        app.command(name, short_help=summary, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    escape_unencodable_output()
    first = (sys.argv[1:] if arguments is None else arguments)[:1]
    # Only the command that is run is imported. Together they would import the whole compiler.
    named = [name for name in first if name in _COMMANDS]
    app = application(named if named or "--version" in first else _COMMANDS)
    with report_errors(), progress.showing_activities():
        # On Windows, Typer would expand *, ~ and %NAME% even inside quotes, also in the arguments of exec's program.
        app(arguments, prog_name="tilewright", windows_expand_args=False)
