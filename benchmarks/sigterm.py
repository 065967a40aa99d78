"""From SIGTERM to a committed checkpoint, beside three steps and one undisturbed save."""

import contextlib
import logging
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import gpts
import jax
import measure

import jaxresume as jr
from jaxresume import trainer
from jaxresume.job import prepare
from jaxresume.run.directory import journal
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.training import compilation_cache


@compilation_cache.enabled()
def main(folder: Path) -> None:
    job, chance = prepare(gpts.config(folder, "50ms"), ()), random.Random(0)

    def latest_save() -> journal.Line:
        directory = RunDirectory(job.config.run_dir)
        return journal.read_last(directory.saves(directory.numbers()[-1])) or {}

    def preempted() -> float:
        """The save is the attempt's first, as it may well be."""
        training, sent = trainer.set_up(job, 0), []

        def send() -> None:
            sent.append(time.time())
            os.kill(os.getpid(), signal.SIGTERM)

        with contextlib.suppress(jr.Preempted), training.run:
            for number, _ in enumerate(training.steps()):
                if number == 5:
                    threading.Timer(chance.uniform(0.1, 0.3), send).start()
        return latest_save()["time"] - sent[0]

    def by_parts() -> float:
        training, ends = trainer.set_up(job, 0), []
        with contextlib.suppress(jr.Preempted), training.run:
            for _, metrics in training.steps():
                jax.block_until_ready(metrics)
                ends.append(time.time())
                if len(ends) == 8:
                    signal.raise_signal(signal.SIGTERM)
        save = latest_save()
        return ends[-1] - ends[-4] + save["pause"] + save["seconds"]

    results = measure.in_turns({"jaxresume": preempted, "three steps and a save": by_parts}, 9)
    measure.report("SIGTERM to a committed checkpoint", "s", results, "<= 1.2")


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
