"""The `jaxresume` command."""

import io
import logging
import sys

import typer

from jaxresume import library_logs, messages
from jaxresume.cli.commands import checkpoints, data, proof, running, training, trying
from jaxresume.errors import Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for _subject in (training, data, running, checkpoints, trying, proof):
    app.add_typer(_subject.app)


@app.callback()
def _about() -> None:
    """Training that resumes exactly, however it was stopped."""


def _report_unraisable(what: "sys.UnraisableHookArgs") -> None:
    # After a failed save, TensorStore's other writes report to an event loop that is closed.
    if str(what.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(what)


def main() -> None:
    messages.show_with(logging.StreamHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    library_logs.show_warnings()
    sys.unraisablehook = _report_unraisable
    try:
        app(prog_name="jaxresume")
    except Error as error:
        messages.log.error(error.full_text())
        sys.exit(error.exit_code)
