"""Evaluate as the attempt did: with its XLA flags and threads, and its CPU devices and hosts."""

import importlib.metadata
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict

import jax
from jax._src import xla_bridge

from jaxresume.errors import Error
from jaxresume.run.checkpoints import StepChoice, choose, despite_pruning
from jaxresume.run.resume import compiled
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path, PathLike
from jaxresume.tools import local_hosts
from jaxresume.tools.audit import surroundings
from jaxresume.tools.scratch import scratch_folder
from jaxresume.tools.trying.evaluate import Evaluated, checked_overrides, evaluate
from jaxresume.tools.trying.kept import KeptStep, describe, is_given


def evaluate_like_the_run(
    run: PathLike, step: StepChoice, data: str | None, overrides: Sequence[str]
) -> Evaluated:
    """Set this process up like the attempt that evaluated the step, and evaluate.

    The setup is left out if JAX has started already, or if the overrides give another mesh.
    """
    overrides = checked_overrides(data, overrides)
    if xla_bridge.backends_are_initialized() or is_given(overrides, "mesh"):
        return evaluate(run, step, overrides)
    kept = despite_pruning(lambda: describe(choose(run, step)))
    recorded = kept.attempt.conditions.environment
    if recorded["hosts"] > 1 and _is_simulated(recorded):
        return _on_hosts(kept, {"run": os.fspath(run), "step": step, "overrides": overrides})
    _imitate(recorded, kept.attempt.config)
    return evaluate(run, step, overrides)


def _is_simulated(recorded: Document) -> bool:
    """A run on CPUs is evaluated on CPUs, unless the user has chosen another platform."""
    wants_cpu = jax.config.values["jax_platforms"] in (None, "", "cpu")
    return wants_cpu and surroundings.can_simulate(recorded)


def _imitate(recorded: Document, config: Document) -> None:
    # XLA aborts at a flag that it does not know.
    knows_the_flags = recorded.get("jaxlib") == importlib.metadata.version("jaxlib")
    for name, value in surroundings.variables(recorded, recorded["hosts"]).items():
        if name in recorded and (name != "XLA_FLAGS" or knows_the_flags):
            os.environ.pop(name, None)
            os.environ.update({name: value} if value else {})
    if _is_simulated(recorded):
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", recorded["devices"] // recorded["hosts"])
    surroundings.imitate(recorded, config)


def _on_hosts(kept: KeptStep, arguments: Document) -> Evaluated:
    """Evaluate with one local process for each host of the run."""
    # One process with as many devices would add up in another order, and round differently.
    recorded = kept.attempt.conditions.environment
    count = recorded["hosts"]
    order = {"recorded": recorded, "config": kept.attempt.config, "arguments": arguments}
    try:
        with scratch_folder("eval", None) as folder:
            return Evaluated(**local_hosts.run(__name__, order, count, Path(folder), os.environ))
    except local_hosts.Crashed as crash:
        raise Error(
            f"One of the {count} processes that simulate the run's hosts ended with code "
            f"{crash.code}. If the task's code has failed, its traceback is above. To evaluate in "
            "one process, add mesh.data=-1."
        ) from None


def _evaluate_on_a_host(order: Document, join: Callable[[], None]) -> Document:
    _imitate(order["recorded"], order["config"])
    join()
    compiled.use_one_cache_or_none()
    return asdict(evaluate(**order["arguments"]))


if __name__ == "__main__":
    local_hosts.serve(_evaluate_on_a_host)
