"""The commands `train`, `plan` and `examples`."""

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxresume import allocator, messages
from jaxresume.cli import check as checking
from jaxresume.cli.options import ConfigPath, Json, Overrides, printable, show
from jaxresume.restarts.supervisor import supervise
from jaxresume.run.control import signals

if TYPE_CHECKING:
    from jaxresume.tools.examples import Copied
    from jaxresume.tools.plan.plan import Plan

app = typer.Typer()


def _seconds(text: str) -> object:
    return typer.Option(metavar="SECONDS", help=text)


def _check_option(metavar: str, text: str, min: int | None = None) -> object:
    return typer.Option(metavar=metavar, min=min, help=f"With --check: {text}")


@app.command()
def train(
    config: ConfigPath,
    overrides: Overrides = None,
    allow_change: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Resume although this setting has changed."),
    ] = None,
    restarts: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=0,
            help="Restart after a crash. Give up after N restarts with no new checkpoint.",
        ),
    ] = 0,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="With several hosts: the address of process 0."),
    ] = None,
    num_processes: Annotated[
        int | None, typer.Option(metavar="N", help="The number of processes.")
    ] = None,
    process_id: Annotated[
        int | None, typer.Option(metavar="I", help="This process's number, from 0.")
    ] = None,
    join_timeout: Annotated[
        int | None, _seconds("How long to wait for all hosts to start.")
    ] = None,
    heartbeat_timeout: Annotated[
        int | None, _seconds("How long a host may be silent before it counts as lost.")
    ] = None,
    exit_timeout: Annotated[int | None, _seconds("How long to wait for all hosts to exit.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Check the launch for mistakes. Do not train or write.")
    ] = False,
    target: Annotated[str | None, _check_option("NAME", "the hardware, such as v5e-16.")] = None,
    devices: Annotated[
        int | None, _check_option("N", "the total number of devices.", min=1)
    ] = None,
    hosts: Annotated[int | None, _check_option("N", "the number of processes.", min=1)] = None,
    remote: Annotated[
        bool,
        typer.Option(
            "--remote",
            help="With --check: accept files, packages and credentials that are missing here.",
        ),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="With --check: print JSON.")] = False,
) -> None:
    """Start a run, or resume it."""
    connection = {
        "coordinator": coordinator,
        "num_processes": num_processes,
        "process_id": process_id,
        "join_timeout": join_timeout,
        "heartbeat_timeout": heartbeat_timeout,
        "exit_timeout": exit_timeout,
    }
    machines: dict[str, Any] = {"target": target, "devices": devices, "hosts": hosts}
    if check:
        checking.refuse_flags(
            {"restarts": restarts or None, **connection},
            "with --check, which runs once and joins no other host. To check for many hosts, give "
            "--target, or --devices and --hosts.",
        )
        changes = overrides or [], allow_change or []
        checking.check(config, *changes, **machines, remote=remote, as_json=as_json)
        return
    way_out = "A launch trains on the devices that it finds."
    if not (remote or any(machines.values())):
        way_out = "For a run's progress as JSON, use `jaxresume status RUN --json`."
    checking.refuse_flags(
        {**machines, "remote": remote or None, "json": as_json or None},
        f"without --check. {way_out}",
    )
    signals.exit_on_stop(75)  # There is nothing to save until the run handles the signals.
    allocator.keep_freed_memory()
    if restarts:
        supervise(config, overrides or [], restarts)  # It returns only in the child processes.

    gc.disable()  # Garbage collection during the imports costs a second and frees little.
    from jaxresume.cli.train import train

    gc.freeze()
    gc.enable()
    train(config, overrides or [], allow_change or [], connection)


@app.command()
def plan(
    config: ConfigPath,
    target: Annotated[
        str, typer.Option(metavar="NAME", help="The hardware, such as v5e-16 or h100-8.")
    ],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Compile the train step for TPUs or GPUs, and see whether it fits."""
    from jaxresume.tools.plan.plan import plan

    found = plan(config, target, overrides or [])
    show(found, as_json, _plan)
    raise typer.Exit(not found.fits)


def _plan(plan: "Plan") -> Iterator[str]:
    mesh = "".join(f", {axis} {size}" for axis, size in (plan.mesh or {}).items())
    yield f"target      {plan.target}: {plan.chips} chip{'s' * (plan.chips > 1)}{mesh}"
    yield f"parameters  {plan.parameters:,}"
    yield f"checkpoint  {messages.size(plan.checkpoint_bytes)}"
    yield f"FLOPs       {plan.flops_per_step:.3g} a step"
    if plan.bytes_per_chip:
        used, there = (count / 2**30 for count in (plan.bytes_per_chip, plan.chip_bytes))
        yield f"memory      {used:.2f} of {there:.0f} GiB on each chip"
    if plan.assumption:
        yield plan.assumption
    if not plan.divides:
        yield f"The batch or the mesh does not divide. {plan.problem}"
    else:
        yield "It divides, and it fits." if plan.fits else f"It does not fit. {plan.problem}"


@app.command()
def examples(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="It is created if it is missing.")],
    as_json: Json = False,
) -> None:
    """Copy the configs, examples and TPU scripts to DIR. No file is overwritten."""
    from jaxresume.tools.examples import copy_examples

    show(copy_examples(folder), as_json, _copied)


def _copied(copied: "Copied") -> Iterator[str]:
    written = messages.count(len(copied.written), "file")
    yield printable(f"wrote {written} to {copied.folder}")
    if copied.identical:
        yield f"already there, and identical: {len(copied.identical)}"
    for name in copied.different:
        yield f"kept your {name}, which differs from the installed one"
