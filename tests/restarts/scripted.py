"""The real supervisor, whose children run the Python code that they are given, one text each.

The arguments are a config, the limit, and the texts. It needs no JAX, so it starts at once.
"""

import logging
import os
import signal
import sys
import time
from pathlib import Path

from jaxresume import messages, supervised
from jaxresume.restarts.supervisor import supervise
from jaxresume.run.control import signals


def save(step):
    os.makedirs(f"run/checkpoints/{step}")


def hold():
    print("holding", os.getpid(), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)


def print_signals():
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: os.write(1, b"got %d\n" % number))


if __name__ == "__main__":
    config, limit, *texts = sys.argv[1:]
    sys.platform = os.environ.get("PLATFORM", sys.platform)
    messages.show_with(logging.StreamHandler())
    signals.exit_on_stop(75)
    supervise(config, [], int(limit))
    with Path("starts").open("a") as starts:
        number = starts.tell()
        starts.write(".")
    exec(texts[number], {**globals(), "supervised": supervised})
