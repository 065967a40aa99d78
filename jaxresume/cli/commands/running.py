"""Commands that watch a run, or ask something of it."""

import json
import sys

import typer

from jaxresume.cli.options import Json, RunPath

app = typer.Typer()


@app.command()
def history(run: RunPath, as_json: Json = False) -> None:
    """Print one line for each step of a run."""
    from jaxresume.cli import tables
    from jaxresume.tools.history import history

    rows = history(run)
    lines = map(json.dumps, rows) if as_json else tables.history(rows)
    sys.stdout.writelines(f"{line}\n" for line in lines)
