"""Commands that show a run's state, or send it a request."""

import itertools
import json
import sys
from typing import Annotated

import typer

from jaxresume.cli.options import Json, RunPath, show

app = typer.Typer()

RunPaths = Annotated[
    list[str], typer.Argument(metavar="PATH...", help="Runs, or folders that hold runs.")
]
Wait = Annotated[bool, typer.Option(help="Wait until the run has answered.")]
Timeout = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")]


@app.command()
def status(run: RunPath, as_json: Json = False) -> None:
    """Show a run's state, its progress and how its time was spent."""
    from jaxresume.cli import tables
    from jaxresume.tools.status import status

    show(status(run), as_json, tables.status)


@app.command()
def runs(paths: RunPaths, as_json: Json = False) -> None:
    """List runs with their results, and the settings in which they differ."""
    from jaxresume.cli import runs_table
    from jaxresume.tools.runs import runs

    rows = runs(paths)
    show(rows, as_json, runs_table.lines)
    raise typer.Exit(any(row.problems for row in rows))


@app.command()
def history(
    run: RunPath,
    as_json: Json = False,
    speed: Annotated[bool, typer.Option("--speed", help="Add throughput and MFU.")] = False,
) -> None:
    """Print one line for each step of a run."""
    from jaxresume.cli import tables
    from jaxresume.tools.history import history

    rows = history(run, speed=speed)
    lines = map(json.dumps, rows) if as_json else tables.history(rows)
    # Under PYTHONUNBUFFERED, usual in containers, each write is a system call.
    while some := list(itertools.islice(lines, 1000)):
        sys.stdout.write("\n".join(some) + "\n")


@app.command()
def report(
    paths: RunPaths,
    out: Annotated[str, typer.Option(metavar="FILE", help="The page to write.")] = "report.html",
    as_json: Json = False,
) -> None:
    """Write one HTML page on a run, or on several with their curves together."""
    from jaxresume.tools.report import WrittenForMany, report

    written = report(paths, out)
    show(written, as_json, lambda written: [f"wrote {written.out}"])
    if isinstance(written, WrittenForMany) and any(row.problems for row in written.runs):
        raise typer.Exit(1)


@app.command()
def save(run: RunPath, wait: Wait = True, timeout: Timeout = "10m", as_json: Json = False) -> None:
    """Ask a live run to save and continue."""
    from jaxresume.cli import tables
    from jaxresume.tools.requests import save

    show(save(run, wait=wait, timeout=timeout), as_json, tables.answer)


@app.command()
def stop(run: RunPath, wait: Wait = True, timeout: Timeout = "10m", as_json: Json = False) -> None:
    """Ask a live run to save and exit with code 3."""
    from jaxresume.cli import tables
    from jaxresume.tools.requests import stop

    show(stop(run, wait=wait, timeout=timeout), as_json, tables.answer)
