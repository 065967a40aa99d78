"""Run a part of a tool in new local processes, one for each host that the run had.

They must be new, because JAX cannot change its devices once it has started.
"""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping

from jaxresume import hosts, library_logs, messages
from jaxresume.cluster import connect
from jaxresume.errors import Error, Refused
from jaxresume.storage import files
from jaxresume.storage.documents import Document
from jaxresume.storage.files import Path

# A host's work is given the order, and a function that joins the other hosts. It sets JAX up,
# calls that function, and returns its result.
Work = Callable[[Document, Callable[[], None]], Document]

_ORDER = "order.json"
_POLL_SECONDS = 0.05
_STANDARD_ERROR = 2


class Crashed(Exception):
    """A process ended without a result or an error message."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


def run(
    module: str, order: Document, count: int, folder: Path, variables: Mapping[str, str]
) -> Document:
    """Run `module`, which must call `serve`, on `count` hosts, and return the result of host 0.

    The order and the outcomes pass through `folder`. An `Error` of any host is raised here.
    """
    files.write(folder / _ORDER, json.dumps(order).encode())
    coordinator = _free_address() if count > 1 else ""
    command = [sys.executable, "-m", module, str(folder), coordinator, str(count)]
    code = _run_together([[*command, str(host)] for host in range(count)], variables)
    outcomes = []
    for host in range(count):
        outcomes.append(json.loads(files.read(_outcome(folder, host)) or b"{}"))
        files.remove(_outcome(folder, host))
    for outcome in outcomes:
        if "error" in outcome:
            raise (Refused if outcome["is_refusal"] else Error)(outcome["error"])
    if code or not outcomes[0]:
        raise Crashed(code)
    result: Document = outcomes[0]["result"]
    return result


def serve(work: Work) -> None:
    """Be one of the hosts that `run` has started."""
    folder, coordinator = Path(sys.argv[1]), sys.argv[2]
    count, host = int(sys.argv[3]), int(sys.argv[4])
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The command itself answers Ctrl-C.
    messages.show_with(logging.StreamHandler())
    messages.show_by_default(first_host=host == 0)
    library_logs.show_warnings()

    def join() -> None:
        connect(coordinator or None, count, host)
        hosts.compile_alike()

    def report(**outcome: object) -> None:
        files.write(_outcome(folder, host), json.dumps(outcome).encode())

    try:
        report(result=work(json.loads(files.read(folder / _ORDER) or b""), join))
        return
    except Error as error:
        report(error=error.full_text(), is_refusal=isinstance(error, Refused))
    except Exception:
        traceback.print_exc()
    os._exit(1)  # An orderly exit would wait for the other hosts.


def _outcome(folder: Path, host: int) -> Path:
    return folder / f"outcome-{host}.json"


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "{}:{}".format(*probe.getsockname())


def _run_together(commands: list[list[str]], variables: Mapping[str, str]) -> int:
    """Run the commands at once. If one fails, kill the others and return its exit code."""
    with contextlib.ExitStack() as cleanup:
        running = []
        for command in commands:
            # What a task prints must not mix with the result.
            process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=_STANDARD_ERROR
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            running.append(process)
        while None in (codes := [process.poll() for process in running]) and not any(codes):
            time.sleep(_POLL_SECONDS)
        return next(filter(None, codes), 0)
