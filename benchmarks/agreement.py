"""What it adds to each step that two hosts, over loopback, learn of each other's signals."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import measure
import numpy as np
from jax.experimental import multihost_utils

import jaxresume as jr
from jaxresume.run.control.agreement import Agreement, Flags

STEPS, STEP_SECONDS = 100, 0.005


def host(port: int, number: int) -> None:
    jr.connect(f"127.0.0.1:{port}", 2, number)
    agreement = Agreement()

    def vote(share: Any) -> None:
        agreement.hear()
        agreement.vote(Flags(), share)

    def cost(exchange: Callable[[], object]) -> float:
        spent = 0.0
        for _ in range(STEPS):
            # The accelerator is at work. A step ends on all hosts at once, with its all-reduce.
            time.sleep(STEP_SECONDS - time.monotonic() % STEP_SECONDS)
            spent += measure.seconds(exchange)
        agreement.hear()
        return spent / STEPS * 1000

    ready = agreement.share(0)
    exchanges = {
        "jaxresume": lambda: vote(ready),
        "broadcast_one_to_all": lambda: multihost_utils.broadcast_one_to_all(np.False_),
        "with the prefetch thread's part": lambda: vote(agreement.share(time.monotonic_ns())),
    }
    contenders = {name: lambda one=one: cost(one) for name, one in exchanges.items()}
    results = measure.in_turns(contenders, 9)
    if number == 0:
        measure.report("Agreement on each step, 2 hosts", "ms", results, "<= 0.3")


if __name__ == "__main__":
    if sys.argv[1:]:
        host(*map(int, sys.argv[1:]))
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            free = probe.getsockname()[1]
        hosts = [subprocess.Popen([sys.executable, __file__, str(free), str(n)]) for n in range(2)]
        sys.exit(max(abs(process.wait()) for process in hosts))
