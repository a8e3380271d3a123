"""The `tilewright` command: one file for each subcommand, beside the modules that they share."""

from collections.abc import Sequence

import typer

from tilewright.cli import bench, check, conv, exec, explain, info, run, transpose, warm
from tilewright.cli.status_line import showing_progress
from tilewright.cli.terminal import escape_unencodable_output, report_errors

# With no markup mode, help and usage errors are plain text, and print without importing rich.
app = typer.Typer(
    help="Run convolutional networks on CPUs.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    check.check,
    bench.bench,
    explain.explain,
    conv.conv,
    transpose.transpose,
    warm.warm,
    info.info,
):
    app.command()(command)
app.command("exec", context_settings=exec.CONTEXT_SETTINGS)(exec.execute)


def main(arguments: Sequence[str] | None = None) -> None:
    escape_unencodable_output()
    with report_errors(), showing_progress():
        # On Windows, Typer would expand *, ~ and %NAME% even inside quotes, also in the arguments of exec's program.
        app(arguments, prog_name="tilewright", windows_expand_args=False)
