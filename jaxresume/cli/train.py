"""The `train` command, and how its process leaves when it is one of several."""

import os
import sys
import traceback
from typing import NoReturn

import jax

from jaxresume import cluster, hosts, trainer
from jaxresume.cli.options import printable
from jaxresume.cli.progress import show_progress
from jaxresume.errors import LOST_PEER, EarlyExit, Error, Refused
from jaxresume.messages import log
from jaxresume.training import hardware


def train(
    config: str,
    overrides: list[str],
    allow_change: list[str],
    place: tuple[str | None, int | None, int | None],
) -> None:
    hardware.pin_cpu_threads(config, overrides)
    cluster.connect(*place)
    if hosts.count() > 1 and jax.default_backend() == "cpu":
        _silence_gloo()
    try:
        with show_progress(hosts.is_first()) as on_step:
            result = trainer.train(config, overrides, allow_change=allow_change, on_step=on_step)
    except (Exception, EarlyExit) as error:
        if hosts.count() > 1:
            _leave(error)
        raise
    log.info(f"finished at step {result.step}")
    if result.sample is not None and hosts.is_first():
        print(printable(result.sample))


def _silence_gloo() -> None:
    """It greets each new group of devices on standard output, from C++. Python's prints stay."""
    sys.stdout = open(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)  # noqa: SIM115
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def _leave(error: Exception | EarlyExit) -> NoReturn:
    """Without joining threads, which may be waiting for a host that will never come."""
    lost = hosts.is_lost_peer(error) or getattr(error, "reason", None) == LOST_PEER
    code = 75 if lost else getattr(error, "exit_code", 1)
    if lost:
        log.error(f"{LOST_PEER}; run the same command again on every host to resume.")
    elif isinstance(error, Error):
        log.error(error.full_text())
    elif not isinstance(error, EarlyExit):
        traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
    try:
        # Where all hosts are leaving, host 0 goes last: without it JAX aborts the others.
        if not lost and (hosts.is_shared(error) or isinstance(error, EarlyExit | Refused)):
            jax.distributed.shutdown()
    finally:
        os._exit(code)
