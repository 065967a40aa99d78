"""Commands that train."""

import gc
import os
import signal
from typing import Annotated

import typer

from jaxresume.cli.options import ConfigPath, Overrides

app = typer.Typer()


@app.command()
def train(
    config: ConfigPath,
    overrides: Overrides = None,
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
