"""Train in a child process, and make a new child for as long as the policy says so.

A child is a fork of a process that has parsed the command line and done nothing else. So the
first start costs one fork, and each restart is as fresh as a new command.
"""

import contextlib
import os
import signal
import stat
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from jaxresume import supervised
from jaxresume.errors import Error, Refused
from jaxresume.messages import log
from jaxresume.restarts import policy
from jaxresume.restarts.children import Children
from jaxresume.run.control import signals
from jaxresume.supervised import Event

# At a restart no host has to boot or install anything, so a host that is this late is lost.
_REJOIN_SECONDS = 600
_LISTING_SECONDS = 60


def supervise(config: str, overrides: Sequence[str], limit: int) -> None:
    """Fork and restart training. Returns in each child, and raises `SystemExit` in the parent."""
    _require_rereadable(config)
    children, first_start = Children(), time.monotonic()
    exits: list[policy.Exit] = []
    while True:
        reader, writer = os.pipe()
        if children.fork():
            os.close(reader)
            supervised.attach(writer, first_start)
            if exits and not os.environ.get("JAXRESUME_JOIN_TIMEOUT"):
                os.environ["JAXRESUME_JOIN_TIMEOUT"] = str(_REJOIN_SECONDS)
            return
        os.close(writer)
        ended = policy.Exit(children.wait(), _read_events(reader))
        ended_at = time.monotonic()
        if ended.is_crash or ended.code < 0:
            children.kill_leftovers()
        signals.discard_closed_output()
        # A request outranks a signal: it means that no scheduler should start the run again.
        if children.told_to_stop and Event.STOP_REQUEST not in ended.events:
            sys.exit(ended.shell_code)
        if ended.is_crash and not ended.was_stopping:
            ended = replace(ended, checkpoints=_find_checkpoints(children, config, overrides))
            _exit_if_told(children)
        exits.append(ended)
        decision = policy.decide(exits, limit)
        if isinstance(decision, policy.End):
            if decision.message:
                log.error(decision.message)
            sys.exit(decision.code)
        log.warning(decision.message)
        children.sleep_until(ended_at + decision.pause)
        _exit_if_told(children)


def _require_rereadable(config: str) -> None:
    with contextlib.suppress(OSError):  # Training reports a config that is not there.
        mode = os.stat(os.path.expanduser(config)).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise Refused(
                f"Each restart reads the config again, and {config} can be read only once. "
                "Write it to a file, or leave out --restarts."
            )


def _exit_if_told(children: Children) -> None:
    if children.told_to_stop:
        signals.discard_closed_output()
        sys.exit(policy.RUN_AGAIN)


def _read_events(pipe: int) -> frozenset[Event]:
    os.set_blocking(pipe, False)  # A worker of the child's may still hold the other end.
    with open(pipe, "rb", buffering=0) as file:
        told = file.read() or b""
    return frozenset(event for event in Event if event.value in told)


def _find_checkpoints(children: Children, config: str, overrides: Sequence[str]) -> frozenset[int]:
    """The run's steps, or none if they cannot be listed.

    A child lists them. Storage may hang, and a bucket's client leaves threads and connections
    that the next fork must not inherit.
    """
    reader, writer = os.pipe()
    if children.fork():
        _write_checkpoints(writer, config, overrides)
    os.close(writer)
    with open(reader, "rb") as file:
        listed = file.read()
    code = children.wait()
    if code == -signal.SIGALRM:
        log.warning("Listing the checkpoints took too long, so none counts as new for --restarts.")
    return frozenset(map(int, listed.split()) if code == 0 else ())


def _write_checkpoints(pipe: int, config: str, overrides: Sequence[str]) -> NoReturn:
    try:
        for number in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)  # A Python handler waits for a call that hangs.
        signal.alarm(_LISTING_SECONDS)

        from jaxresume.config.load import load
        from jaxresume.run.directory.attempts import RunDirectory

        steps = RunDirectory(load(config, overrides).run_dir).checkpoints.steps()
        with open(pipe, "w") as file:
            print(*steps, file=file)
        os._exit(0)
    except Error as error:
        log.warning(f"The checkpoints cannot be listed, so none counts as new: {error}")
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
