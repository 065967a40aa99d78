"""One launch of a drill, as a process of its own: the real trainer, on a little of the data."""

import dataclasses
import json
import os
import signal
import sys
import time
from typing import Any

from jaxresume import trainer
from jaxresume.checkpoint import digest, leaves
from jaxresume.checkpoint.facts import PIPELINE
from jaxresume.cluster import connect
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.mixture import Mixed
from jaxresume.data.sources import Source, evenly_spaced
from jaxresume.job import prepare
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.resume.drift import TRANSFORM
from jaxresume.tools import child
from jaxresume.tools.drill.trace import Seen
from jaxresume.training import compilation_cache, hardware
from jaxresume.training.task import held_out


@dataclasses.dataclass(frozen=True)
class _Sample:
    source: Source
    numbers: list[int]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> object:
        return self.source[self.numbers[index]]

    @property
    def tokenizer(self) -> object:
        return getattr(self.source, "tokenizer", None)


def _shortened(source: Source, batches: float, batch_size: int) -> Source:
    """A sample of `source`, so that a few steps cross an epoch's end and a short last batch."""
    if isinstance(source, Mixed):
        return source  # It has no epochs.
    return _Sample(source, evenly_spaced(len(source), max(2, int(batches * batch_size))))


def _two_batches(data: Source | PipelineDataset, batch_size: int) -> Source | PipelineDataset:
    if isinstance(data, PipelineDataset):
        return dataclasses.replace(data, most_batches=2)
    return _shortened(data, 1.5, batch_size)


def _digests(tree: leaves.Tree) -> dict[str, str]:
    begun = {name: digest.begin(leaf) for name, leaf in leaves.named(tree).items()}
    return {name: finish().text for name, finish in begun.items()}


def _die_before_renaming(ending: str) -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename" and os.fspath(arguments[0]).endswith(ending):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@compilation_cache.enabled()
def launch(
    config: dict[str, object], trace: str, stop: str | None, step: int | None, rename: str | None
) -> None:
    """Sends itself the signal `stop` after `step`, or SIGKILL when a save comes to `rename`."""
    hardware.pin_cpu_threads(config, ())
    connect(num_processes=1)
    job = prepare(config, ())
    size, task = job.config.data.batch_size, job.task
    train: Source | PipelineDataset
    data: dict[str, object]
    if isinstance(task.train, PipelineDataset):
        train, data = task.train, {PIPELINE: True}
    else:
        train = _shortened(task.train, 4.5, max(job.config.data.batch_sizes))
        data = {**fingerprint(task.train), "drilled": fingerprint(train).get("sample")}
    sets = {name: _two_batches(data, size) for name, data in held_out(task).items()}
    short = dataclasses.replace(task, train=train, eval=sets.pop("", None), eval_sets=sets)
    if rename:
        _die_before_renaming(rename)
    with open(trace, "w", buffering=1) as file:
        print(json.dumps(data), file=file)
        # Allowing this change means that a batch that differs is traced instead of refused.
        training = trainer.set_up(
            dataclasses.replace(job, task=short), time.monotonic(), [TRANSFORM]
        )
        with training.run as run:
            print(json.dumps(vars(Seen(run.step, _digests(run.state)))), file=file)
            for batch, metrics in training.steps():
                loss = repr(float(metrics["loss"]))
                seen = Seen(run.step, _digests(run.state), _digests(batch), loss, run.ends_epoch)
                print(json.dumps(vars(seen)), file=file)
                if stop and run.step == step:
                    os.kill(os.getpid(), signal.Signals[stop])


if __name__ == "__main__":
    child.serve(launch)
