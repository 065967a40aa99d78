"""The `jaxresume` command. Each command imports what it needs, so that `--help` is quick."""

import gc
import io
import json
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from jaxresume import messages
from jaxresume.errors import Error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.callback()
def _about() -> None:
    """Training that resumes exactly, however it was stopped."""


@app.command()
def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=5.")
    ] = None,
    allow_change: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Consent to a changed setting.")
    ] = None,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Process 0's address, on many hosts.")
    ] = None,
    num_processes: Annotated[int | None, typer.Option(metavar="N", help="How many hosts.")] = None,
    process_id: Annotated[int | None, typer.Option(metavar="I", help="This one, from 0.")] = None,
) -> None:
    """Start a run, or resume it."""
    # Until the run takes these signals over, there is nothing to save.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(75))

    gc.disable()  # The imports make objects that last, and searching them costs a second.
    from jaxresume.cli.train import train

    gc.freeze()
    gc.enable()
    train(config, overrides or [], allow_change or [], (coordinator, num_processes, process_id))


@app.command()
def history(run: RunPath, as_json: Json = False) -> None:
    """Print one line for each step of a run."""
    from jaxresume.cli import tables
    from jaxresume.tools.history import history

    rows = history(run)
    lines = map(json.dumps, rows) if as_json else tables.history(rows)
    sys.stdout.writelines(f"{line}\n" for line in lines)


def main() -> None:
    messages.show_with(logging.StreamHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Orbax, Grain and gcsfs narrate through these. What matters reaches us as an exception.
    for name in ("absl", "gcsfs"):
        logging.getLogger(name).disabled = True
    try:
        app(prog_name="jaxresume")
    except Error as error:
        messages.log.error(error.full_text())
        sys.exit(error.exit_code)
