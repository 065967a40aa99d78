"""Make a pipeline's worker processes survive a stop signal, and exit when their parent dies.

By default, a signal to the whole job kills Grain's and PyTorch's workers, just when the run needs
one more batch to save. Grain's workers also keep running after their parent is killed.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

from jaxresume.data.own_sources import parts_of
from jaxresume.data.pipelines.kinds import is_from

_LEFT_TO_THE_PARENT = ("SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU")
# SIGTERM is also how a library ends a worker that is stuck, so it is only delayed.
_SECONDS_AFTER_SIGTERM = 30


def protect(dataset: object) -> None:
    """Add a step to the function that each worker of `dataset` calls as it starts."""
    for part in parts_of(dataset):
        if type(part).__name__ == "ProcessPrefetchIterDataset":
            name = "_worker_init_fn"
        elif is_from(part, "torch.utils.data", "DataLoader"):
            name = "worker_init_fn"
        else:
            continue
        if not isinstance(own := getattr(part, name), _WorkerStart):
            setattr(part, name, _WorkerStart(own))


@dataclass(frozen=True)
class _WorkerStart:
    own: Callable[..., object] | None

    def __call__(self, *arguments: object) -> None:
        for name in _LEFT_TO_THE_PARENT:
            # A handler, because the worker's own children would inherit SIG_IGN.
            signal.signal(signal.Signals[name], lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: _exit_later())
        threading.Thread(target=_exit_with_the_parent, daemon=True).start()
        if self.own:
            self.own(*arguments)


def _exit_later() -> None:
    timer = threading.Timer(_SECONDS_AFTER_SIGTERM, os._exit, [128 + signal.SIGTERM])
    timer.daemon = True
    timer.start()


def _exit_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
