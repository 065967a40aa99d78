"""What an attempt is opened with, and the parts that the loop then drives."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from jaxresume.checkpoint.facts import RunFacts
from jaxresume.data.fingerprint import Watched
from jaxresume.run.control.agreement import Agreement
from jaxresume.run.datasets.protocol import Dataset, Loader
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.options import Options
from jaxresume.run.recorder import StepRecorder
from jaxresume.run.recovery.recoverer import Recoverer
from jaxresume.run.resume.plan import Plan
from jaxresume.run.saving.saver import Saver
from jaxresume.run.state import StateGuard
from jaxresume.run.tracking.reporter import Reporter
from jaxresume.run.writer import NullWriter, RunWriter
from jaxresume.storage.lock import Lock


@dataclass(frozen=True)
class Opening:
    """The inputs for opening an attempt.

    Register anything that must be closed with `cleanup`. Read data only inside `watched()`.
    """

    directory: RunDirectory
    dataset: Dataset
    options: Options
    cleanup: contextlib.ExitStack
    watched: Watched
    take_lock: Callable[[], Lock]  # It stays held for the next attempt of this process.


@dataclass(frozen=True)
class AttemptContext:
    """An attempt that has passed its checks, and has begun."""

    directory: RunDirectory
    plan: Plan
    facts: RunFacts  # what all its checkpoints say of the run
    state: StateGuard
    loader: Loader
    agreement: Agreement
    recorder: StepRecorder
    saver: Saver
    writer: RunWriter | NullWriter
    reporter: Reporter
    recoverer: Recoverer
