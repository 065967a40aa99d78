"""Run a launch up to its first write, and report what it would do."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import jax
from jax.sharding import Mesh

from jaxresume import dry_run, job, trainer
from jaxresume.checkpoint import leaves
from jaxresume.config.schema import Config
from jaxresume.dry_run import CannotCheck, DryRun, Machines
from jaxresume.errors import Error, MissingHere, ReadFailed
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.run import rehearse
from jaxresume.storage import lock
from jaxresume.tools.check import without_data


@dataclass(frozen=True)
class Report:
    """The result of a check that passed. An unknown field is None, and `unchecked` says why."""

    run_dir: str
    platform: str
    devices: int
    hosts: int
    mesh: dict[str, int]
    action: Literal["start", "resume", "nothing"] | None = None
    step: int | None = None  # the checkpoint that the launch would restore, or 0
    last_step: int | None = None
    parameters: int | None = None
    changes: list[str] = field(default_factory=list)  # of settings, since that checkpoint
    damaged: list[int] = field(default_factory=list)  # checkpoints that would be set aside
    in_use_by: str | None = None
    unchecked: list[str] = field(default_factory=list)


def check(config: Config, machines: Machines, allow_change: Iterable[str] = ()) -> Report:
    """Raises what the launch would raise. JAX must have as many devices as `machines`."""
    with dry_run.active(machines) as dry:
        try:
            report = _check_with_data(config, allow_change, dry)
        except (Error, ImportError) as error:
            if not _is_inconclusive(error, machines):
                raise
            dry.leave_out(f"the data, the model and the saved run: {error}")
            report = _about(config, machines, without_data.check(config))
        if machines.hosts > 1:
            dry.leave_out("whether all hosts have the same files, and share the run's directory")
        dry.leave_out("whether the step fits the devices' memory: use `jaxresume plan`")
    return replace(report, unchecked=dry.unchecked)


def _check_with_data(config: Config, allow_change: Iterable[str], dry: DryRun) -> Report:
    try:
        dry_run.require_at_hand(config.run_dir)
        holder = lock.holder(RunDirectory(config.run_dir).path)
    except Error as error:
        # Only a new run reads init_from, and it is unknown here whether this run is new.
        if config.init_from or not _is_inconclusive(error, dry.machines):
            raise
        dry.leave_out(f"the saved run, if there is one: {error}")
        as_new = config.model_copy(update={"run_dir": str(dry.scratch / "run")})
        report = _rehearsed(as_new, allow_change, dry.machines)
        return replace(report, run_dir=config.run_dir, action=None, step=None, last_step=None)
    return replace(_rehearsed(config, allow_change, dry.machines), in_use_by=holder)


def _rehearsed(config: Config, allow_change: Iterable[str], machines: Machines) -> Report:
    prepared = job.prepare_loaded(config)
    training = trainer.set_up(prepared, time.monotonic(), allow_change)
    rehearsal = rehearse(training.run)
    start, plan = rehearsal.found.start, rehearsal.checked.plan
    trainer.warn_of_the_schedule(prepared, plan.last_step)
    launch = rehearsal.found.launch
    changes = launch.given_changes(start.facts.conditions, start.timing) if start.step else []
    weights = leaves.named(training.program.abstract_state["params"])
    return replace(
        _about(config, machines, start.mesh),
        action="nothing" if plan.is_finished else "resume" if start.step else "start",
        step=start.step,
        last_step=plan.last_step,
        parameters=sum(weight.size for weight in weights.values()),
        changes=[*map(str, changes)],
        damaged=sorted(start.damaged),
    )


def _about(config: Config, machines: Machines, mesh: Mesh) -> Report:
    sizes = dict(mesh.shape)
    return Report(config.run_dir, machines.platform, jax.device_count(), machines.hosts, sizes)


def _is_inconclusive(error: Exception, machines: Machines) -> bool:
    """Whether this error stops only the check, and the real launch might not have it."""
    is_of_this_machine = isinstance(error, MissingHere | ReadFailed | ImportError)
    return isinstance(error, CannotCheck) or (machines.is_remote and is_of_this_machine)
