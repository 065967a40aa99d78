"""`train --check`: its flags, and its summary."""

import gc
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from jaxresume import messages
from jaxresume.cli.options import printable, show
from jaxresume.errors import Error, MissingHere, Refused

if TYPE_CHECKING:
    from jaxresume.tools.check.check import Report


def refuse_flags(given: Mapping[str, object], why: str) -> None:
    """Refuse the flags that were given. `given` maps each flag's name to its value, or None."""
    if flags := [f"--{name.replace('_', '-')}" for name, x in given.items() if x is not None]:
        raise Refused(f"{' and '.join(flags)} cannot be used {why}")


def check(
    config: str,
    overrides: list[str],
    allow_change: list[str],
    *,
    target: str | None,
    devices: int | None,
    hosts: int | None,
    remote: bool,
    as_json: bool,
) -> None:
    from jaxresume.config.load import load

    try:
        loaded = load(config, overrides)  # First, so that a misspelt key does not wait for JAX.
    except MissingHere as error:
        if remote:
            raise Error(f"Nothing is checked, since the config cannot be read. {error}") from None
        raise
    gc.disable()  # Garbage collection during the imports costs a second and frees little.
    from jaxresume.tools.check import machines

    simulated = machines.simulate(target, devices, hosts, remote)
    from jaxresume.tools.check.check import check

    gc.freeze()
    gc.enable()
    sys.dont_write_bytecode = True  # No __pycache__ beside the modules that the task imports.
    messages.show_by_default(first_host=True)
    show(check(loaded, simulated, allow_change), as_json, _summary)


def _summary(report: "Report") -> Iterator[str]:
    yield f"run          {printable(report.run_dir)}"
    if report.action:
        yield f"launch       {_action(report)}"
    for change in report.changes:
        yield f"change       {printable(change)}"
    for step in report.damaged:
        yield f"damaged      checkpoint {step}, which the launch would set aside"
    if report.in_use_by:
        yield f"in use       by {printable(report.in_use_by)}; a launch is refused until that ends"
    hosts = f" on {report.hosts} hosts" if report.hosts > 1 else ""
    mesh = ", ".join(f"{axis} {size}" for axis, size in report.mesh.items())
    yield f"devices      {report.devices} x {report.platform}{hosts}: {mesh}"
    if report.parameters is not None:
        yield f"parameters   {report.parameters:,}"
    for what in report.unchecked:
        yield f"not checked  {printable(what)}"
    yield "Nothing was refused, and nothing was written."


def _action(report: "Report") -> str:
    if report.action == "nothing":
        return f"has nothing to do: the run has finished, at step {report.step}"
    begins = f"resumes from step {report.step}" if report.step else "starts a new run"
    if report.last_step is None:
        return f"{begins}, and trains to the end of its data"
    if report.last_step == report.step:
        return f"{begins}, and only evaluates it"
    return f"{begins}, and makes {messages.steps((report.step or 0) + 1, report.last_step)}"
