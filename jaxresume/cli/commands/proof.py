"""Commands that show whether a resume is exact, and that go back in a run."""

import json
import shlex
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from jaxresume.cli.options import (
    ConfigPath,
    Json,
    MovedPaths,
    Overrides,
    RunPath,
    printable,
    show,
    stay_on_cpu,
)
from jaxresume.errors import Refused
from jaxresume.messages import log, show_by_default

if TYPE_CHECKING:
    from jaxresume.tools.audit.verdict import Audit
    from jaxresume.tools.compare import Comparison
    from jaxresume.tools.drill.drill import Check, Verdict
    from jaxresume.tools.fork import Fork
    from jaxresume.tools.records import Records

app = typer.Typer()

_MOST_LEAVES = 20

Scratch = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="The folder for temporary files; by default TMPDIR."),
]


@app.command()
def drill(
    config: ConfigPath,
    overrides: Overrides = None,
    devices: Annotated[
        str,
        typer.Option(metavar="1,4,2", help="Also resume on these numbers of simulated devices."),
    ] = "",
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the steps to stop at.")] = 0,
    scratch: Scratch = None,
    as_json: Json = False,
) -> None:
    """Kill a short copy of a run in several ways, and check each resume."""
    from jaxresume.tools.drill.drill import drill

    counts = devices.replace(",", " ").split()
    if devices and not (counts and all(count.isdecimal() for count in counts)):
        raise Refused(f"Cannot read --devices {devices!r}. Write counts with commas: 1,4,2.")

    show_by_default(first_host=True)

    def tell(check: "Check") -> None:
        log.info(f"{'ok    ' if check.passed else 'FAILED'}  {check.name}")

    verdict = drill(
        config,
        overrides or [],
        devices=[*map(int, counts)],
        seed=seed,
        scratch=scratch,
        on_check=tell,
    )
    show(verdict, as_json, _verdict)
    raise typer.Exit(not verdict.passed)


def _verdict(verdict: "Verdict") -> Iterator[str]:
    if verdict.passed:
        alone = f", and {verdict.batches} batches of the pipeline alone" if verdict.batches else ""
        yield (
            "PASSED: after every stop, this config resumed to the run it would have been. "
            f"That covers {verdict.steps} steps{alone}."
        )
    else:
        yield f"FAILED at step {verdict.step}. The cause is the {verdict.cause}."
        yield printable(verdict.detail)


@app.command()
def audit(
    run: RunPath,
    overrides: MovedPaths = None,
    from_step: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="A", help="A checkpoint's step, or 0; by default the last before B."
        ),
    ] = None,
    to_step: Annotated[
        str, typer.Option("--to", metavar="B", help="A checkpoint's step, latest or best.")
    ] = "latest",
    scratch: Scratch = None,
    as_json: Json = False,
) -> None:
    """Retrain from one checkpoint to another, and compare. This runs the task's code."""
    from jaxresume.tools.audit.audit import audit

    show_by_default(first_host=True)
    # Turn SIGTERM into an exception, which ends the training and removes the scratch folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    verdict = audit(run, from_step, to_step, overrides or [], scratch=scratch)
    show(verdict, as_json, _audit)
    raise typer.Exit(not verdict.passed)


def _audit(verdict: "Audit") -> Iterator[str]:
    start, end = verdict.from_step, verdict.to_step
    if verdict.passed:
        first = f"checkpoint {start}" if start else "the run's beginning"
        yield f"PASSED: {first} leads to checkpoint {end}, bit for bit."
        yield f"Steps compared: {end - start}. Evaluations compared: {verdict.evaluations}."
    else:
        where = "" if verdict.step is None else f" at step {verdict.step}"
        yield f"FAILED{where}, in the {verdict.what}."
        yield printable(verdict.detail)
    if verdict.leaves:
        yield f"Leaves of checkpoint {end} that differ: {len(verdict.leaves)}"
        yield from (printable(f"  {name}") for name in verdict.leaves[:_MOST_LEAVES])
        if len(verdict.leaves) > _MOST_LEAVES:
            yield "  (--json lists all)"
    yield from map(printable, verdict.notes)


@app.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="RUN_A", help="A run directory.")],
    b: Annotated[str, typer.Argument(metavar="RUN_B", help="The run to compare with.")],
    as_json: Json = False,
) -> None:
    """Find the first step at which two runs differ."""
    from jaxresume.tools.compare import compare

    found = compare(a, b)
    show(found, as_json, _comparison)
    raise typer.Exit(not found.identical)


def _comparison(found: "Comparison") -> Iterator[str]:
    if first := found.first_difference:
        values = f"{first.a} against {first.b}"
        yield f"The runs first differ at step {first.step}, in {first.what}: {values}."
        if found.first_other_batch is None:
            yield f"Their batches are the same in all {found.compared} steps."
        elif first.what != "batch":
            yield f"Their batches first differ at step {found.first_other_batch}."
    else:
        yield f"The runs are identical in batch and loss for {found.compared} steps."
    if found.steps[0] != found.steps[1]:
        yield "The first has come to step {}, the second to step {}.".format(*found.steps)
    for title, pairs in (("Config", found.config), ("Environment", found.environment)):
        if pairs:
            yield f"{title}:"
        for key, pair in pairs.items():
            one, other = (json.dumps(value, ensure_ascii=False) for value in pair)
            yield printable(f"  {key}: {one} against {other}")


@app.command()
def records(
    run: RunPath,
    step: Annotated[int, typer.Option(metavar="N", help="The step whose batch to list.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="[NAME=]PATH", help="The data's new path, if it has moved."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the records that made a step's batch."""
    stay_on_cpu()
    from jaxresume.tools.records import records

    show(records(run, step, data or []), as_json, _records)


def _records(found: "Records") -> Iterator[str]:
    yield f"step {found.step}: epoch {found.epoch}, {len(found.rows)} records, loss {found.loss}"
    for row in found.rows:
        shown_apart = ("record", "epoch", "text", "counted_text")
        more = [f"{key} {row[key]}" for key in row if key not in shown_apart]
        more += [json.dumps(row["text"], ensure_ascii=False)] if "text" in row else []
        yield printable("  ".join([f"{row['record']:10}", *more]))
        for text in row.get("counted_text", ()):
            yield printable(f"{'':12}in the loss: {json.dumps(text, ensure_ascii=False)}")
    if count := len(found.left_out):
        yield f"a recovery left out {count} records before this step; --json lists them"


@app.command()
def fork(
    run: RunPath,
    new: Annotated[str, typer.Argument(metavar="NEW", help="The new run's directory.")],
    step: Annotated[
        str, typer.Option(metavar="N", help="A kept step, latest, best, min:METRIC or max:METRIC.")
    ],
    skip_steps: Annotated[
        list[str] | None,
        typer.Option(metavar="A:B", help="Pass over the batches of steps A to B, both included."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a new run from an old run's checkpoint."""
    stay_on_cpu()
    from jaxresume.tools.fork import fork

    show(fork(run, new, step, skip_steps or []), as_json, _fork)


def _fork(made: "Fork") -> Iterator[str]:
    yield printable(f"Forked {made.run} at step {made.step}.")
    for first, last in made.skip_steps:
        yield f"The batches of its steps {first} to {last} will be passed over."
    yield printable(f"To go on: jaxresume train CONFIG {shlex.quote(f'run_dir={made.path}')}")
