"""Evaluate as the attempt did: with its XLA flags and threads, and its CPU devices and hosts."""

import importlib.metadata
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict

import jax
from jax._src import xla_bridge

from jaxresume import hosts, library_logs, messages
from jaxresume.cluster import connect
from jaxresume.errors import Error, Refused
from jaxresume.run.checkpoints import StepChoice, choose, despite_pruning
from jaxresume.run.resume import compiled
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path, PathLike
from jaxresume.tools import child
from jaxresume.tools.audit import surroundings
from jaxresume.tools.scratch import scratch_folder
from jaxresume.tools.trying.evaluate import Evaluated, checked_overrides, evaluate
from jaxresume.tools.trying.kept import KeptStep, describe, is_given

_ORDER = "order.json"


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
    with scratch_folder("eval", None) as folder:
        order = {"recorded": recorded, "config": kept.attempt.config, "arguments": arguments}
        files.write(Path(folder, _ORDER), json.dumps(order).encode())
        command = [sys.executable, "-m", __name__, folder, child.free_address()]
        code = child.run_together([[*command, str(host)] for host in range(count)], os.environ)
        outcomes = [json.loads(files.read(Path(folder, str(x))) or b"{}") for x in range(count)]
    for outcome in outcomes:
        if "error" in outcome:
            raise (Refused if outcome["is_refusal"] else Error)(outcome["error"])
    if code or not outcomes[0]:
        raise Error(
            f"One of the {count} processes that simulate the run's hosts ended with code {code}. "
            "If the task's code has failed, its traceback is above. To evaluate in one process, "
            "add mesh.data=-1."
        )
    return Evaluated(**outcomes[0])


def _host(folder: str, coordinator: str, host: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The command itself answers Ctrl-C.
    messages.show_with(logging.StreamHandler())
    messages.show_by_default(first_host=host == 0)
    library_logs.show_warnings()
    order = json.loads(files.read(Path(folder, _ORDER)) or b"")
    outcome = Path(folder, str(host))
    try:
        _imitate(order["recorded"], order["config"])
        connect(coordinator, order["recorded"]["hosts"], host)
        hosts.compile_alike()
        compiled.use_one_cache_or_none()
        files.write(outcome, json.dumps(asdict(evaluate(**order["arguments"]))).encode())
        return
    except Error as error:
        failure = {"error": error.full_text(), "is_refusal": isinstance(error, Refused)}
        files.write(outcome, json.dumps(failure).encode())
    except Exception:
        traceback.print_exc()
    os._exit(1)  # An orderly exit would wait for the other hosts.


if __name__ == "__main__":
    _host(sys.argv[1], sys.argv[2], int(sys.argv[3]))
