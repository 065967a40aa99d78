"""Make a new process compute as an attempt's did, as far as this machine can."""

import ast
import contextlib
import os
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from jaxresume.config.schema import Config
from jaxresume.errors import Refused
from jaxresume.run.directory.attempts import Attempt
from jaxresume.run.resume import environment
from jaxresume.run.resume.drift import Settings
from jaxresume.storage.documents import Document
from jaxresume.training import hardware

_MOST_HOSTS = 16  # Each is a process with a copy of the state.
# An upgrade of jaxresume changes no bits of a run, and Orbax only stores them.
_HARMLESS = ("jaxresume", "orbax-checkpoint")


def count_hosts(attempt: Attempt, config: Config) -> int:
    """How many processes to start."""
    # Several hosts add gradients in a different order than the devices of one host do.
    recorded = attempt.conditions.environment
    count: int = recorded["hosts"]
    if attempt.conditions.is_pipeline and count > 1 and not can_simulate(recorded):
        raise Refused(
            f"Attempt {attempt.number} read a pipeline on {count} hosts, and each host has its own "
            f"part of it. An audit runs on one machine, and simulates up to {_MOST_HOSTS} hosts "
            "only for a run on CPUs. So these steps cannot be audited."
        )
    is_needed = attempt.conditions.is_pipeline or not config.train.fixed_reduction
    return count if can_simulate(recorded) and is_needed else 1


def can_simulate(recorded: Document) -> bool:
    """Whether processes on this machine can stand for the attempt's hosts and devices."""
    return _on_cpu(recorded) and recorded["hosts"] <= _MOST_HOSTS


def variables(recorded: Document, hosts: int) -> dict[str, str | None]:
    """The environment variables for those processes. None unsets one."""
    found: dict[str, str | None] = {
        name: value or None
        for name, value in recorded.items()
        if name.isupper() and isinstance(value, str)
    }
    found["XLA_FLAGS"] = _without_dumps(found.get("XLA_FLAGS") or "") or None
    if _on_cpu(recorded):
        found |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(recorded["devices"] // hosts)}
    # A cache may lie in the run. And code that is compiled anew owes nothing to the run's machine.
    return found | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_COMPILATION_CACHE_DIR": None}


def imitate(recorded: Document, config: Document) -> None:
    """Set JAX's options and the number of cores, before JAX starts."""
    options = {name: value for name, value in recorded.items() if name.startswith("jax_")}
    options["jax_default_matmul_precision"] = recorded.get("matmul precision")
    for name, text in options.items():
        if name in jax.config.values and str(jax.config.values[name]) != str(text):
            # What this JAX does not take is named among the doubts.
            with contextlib.suppress(ValueError, TypeError):
                jax.config.update(name, _parsed(text))
    if "PJRT_NPROC" not in recorded:
        hardware.pin_cpu_threads(config, ())
    cores = recorded.get("cores")
    if isinstance(cores, int) and hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, allowed[:cores])
        if cores > len(allowed) and "NPROC" not in os.environ:
            os.environ.setdefault("PJRT_NPROC", str(cores))


def devices(attempt: Attempt, config: Config) -> list[jax.Device]:
    """As many as the attempt had. Refused if those here could not give its bits."""
    recorded = attempt.conditions.environment
    found = jax.devices()[: recorded["devices"]]
    is_other_kind = found[0].platform == "cpu" and not _on_cpu(recorded)
    is_too_few = len(found) < recorded["devices"] and not config.train.fixed_reduction
    if is_other_kind or is_too_few:
        raise Refused(
            f"Attempt {attempt.number} ran on {recorded['devices']} x {recorded['device']}, and "
            f"here there are {len(found)} x {found[0].device_kind}, which round differently. "
            "Audit these steps on one machine with the same devices. If the run used "
            "train.fixed_reduction, fewer devices of that kind are enough."
        )
    return found


def doubt(attempt: Attempt, config: Config, mesh: Mesh, source: object) -> tuple[str, str]:
    """Why the attempt's numbers may differ here, and why its batches may. Each may be empty.

    All hosts call this together.
    """
    recorded = attempt.conditions.environment
    settings = Settings({}, same_on_any_device_count=config.train.fixed_reduction)
    here = environment.describe(mesh, settings, source)
    if isinstance(flags := recorded.get("XLA_FLAGS"), str):
        recorded = {**recorded, "XLA_FLAGS": _without_dumps(flags)}
    changes = [x for x in environment.changes(recorded, here, settings) if x.key not in _HARMLESS]
    text = f"This is not what attempt {attempt.number} ran on: {'; '.join(map(str, changes))}."
    of_batches = not environment.same_host_platform(recorded, here) or (
        attempt.conditions.is_pipeline and recorded.get("grain") != here.get("grain")
    )
    if not environment.repeats(recorded):
        why = f"Attempt {attempt.number} ran with train.deterministic off, so it does not repeat."
        return why, text * of_batches
    return text * any(x.key != "grain" for x in changes), text * of_batches


def later_consent(latest: Attempt, keys: Sequence[str], since: int) -> str:
    """A doubt, if the run had consent to change one of `keys` after step `since` or a later one."""
    for change in latest.changes:
        if change["key"] in keys and change["step"] >= since:
            return (
                f"After step {change['step']} the run had consent to change {change['key']}, so "
                "the code or data of the earlier steps may be gone. Audit from a later checkpoint, "
                "or put the earlier code and data back."
            )
    return ""


def _on_cpu(recorded: Document) -> bool:
    return bool(recorded["device"] == "cpu")


def _without_dumps(flags: str) -> str:
    """The flags without --xla_dump*, which would overwrite what the run has dumped."""
    return " ".join(flag for flag in flags.split() if not flag.startswith("--xla_dump"))


def _parsed(text: object) -> object:
    try:
        return ast.literal_eval(str(text))
    except (ValueError, SyntaxError):
        return text
