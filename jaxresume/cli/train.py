"""The `train` command, and how its process exits when there are several hosts."""

import contextlib
import importlib
import os
import sys
import traceback
from typing import Any, NoReturn

from jaxresume.cli import warm_up
from jaxresume.cli.options import printable
from jaxresume.cli.progress import show_progress
from jaxresume.errors import LOST_PEER, EarlyExit, Error
from jaxresume.messages import log
from jaxresume.run.control import signals


def train(
    config: str, overrides: list[str], allow_change: list[str], connection: dict[str, Any]
) -> None:
    """`connection` holds the arguments of `jr.connect`."""
    run = warm_up.find_run(config, overrides)
    with contextlib.ExitStack() as stack:
        # In this order, the compiled step is loaded while Flax, Grain and Orbax are imported.
        with warm_up.importing(run):
            from jaxresume import cluster
            from jaxresume.run.resume import preloading
            from jaxresume.training import compilation_cache, hardware

            hardware.pin_cpu_threads(config, overrides)
            cluster.connect(**connection)
            stack.enter_context(compilation_cache.enabled())
            if run:
                stack.enter_context(preloading.for_run(run))
            importlib.import_module("jaxresume.trainer")
        _train(config, overrides, allow_change)


def _train(config: str, overrides: list[str], allow_change: list[str]) -> None:
    import jax

    from jaxresume import hosts, trainer

    if hosts.count() > 1 and jax.default_backend() == "cpu":
        _silence_gloo()
    try:
        with show_progress(hosts.is_first()) as on_step:
            result = trainer.train(config, overrides, allow_change=allow_change, on_step=on_step)
        log.info(f"finished at step {result.step}")
        signals.discard_closed_output()
        if result.sample is not None and hosts.is_first():
            print(printable(result.sample))
    except (Exception, EarlyExit) as error:
        # From here on, a signal must not turn a stopped or failed run into one to restart.
        signals.exit_on_stop(getattr(error, "exit_code", 1))
        if hosts.count() > 1:
            _leave(error)
        raise
    signals.exit_on_stop(0)


def _silence_gloo() -> None:
    """Hide the lines that Gloo prints to standard output from C++. Python's prints stay."""
    sys.stdout = open(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)  # noqa: SIM115
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def _leave(error: BaseException) -> NoReturn:
    from jaxresume import peers

    error = peers.explain(error) or error
    peers.report(error)
    try:
        if isinstance(error, Error):
            log.error(error.full_text())
        elif not isinstance(error, EarlyExit):
            traceback.print_exception(error)
        elif error.reason == LOST_PEER:
            log.error(f"{LOST_PEER}; run the same command again on every host to resume.")
    finally:
        peers.leave(getattr(error, "exit_code", 1))
