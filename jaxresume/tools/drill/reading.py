"""Read a task's pipeline with no training, which is cheap enough to reach later epochs."""

import contextlib
import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxresume.cluster import connect
from jaxresume.data import pytrees
from jaxresume.data.pipelines import kinds, states
from jaxresume.data.pipelines.iterator import FROM_THE_START, StatefulIterator
from jaxresume.job import prepare
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.tools import child
from jaxresume.tools.drill.trace import END


def digests(build: Callable[[], object], stops: Sequence[int]) -> Iterator[str]:
    """Each batch's digest, and then `END`. After each of `stops`, a new pipeline resumes."""
    state, count = FROM_THE_START, 0
    while True:
        pipeline = build()
        with contextlib.closing(StatefulIterator(pipeline, state)) as iterator:
            while True:
                try:
                    batch = next(iterator)
                except StopIteration:
                    yield END
                    return
                state, count = iterator.state(), count + 1
                yield _digest(kinds.with_stacked_columns(batch, pipeline))
                if count in stops:
                    break
        state = states.as_json(state)


def _digest(batch: object) -> str:
    leaves, structure = pytrees.flatten(batch)
    total = hashlib.sha256(pytrees.describe(structure).encode())
    for leaf, name in zip(leaves, pytrees.names(structure), strict=True):
        array = pytrees.as_array(leaf, name)
        total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()[:16]


def read(
    config: dict[str, object], output: str, stops: list[int], most: int, seconds: float
) -> None:
    """Writes the digests of `most` batches, or of those that come in `seconds` after the first."""

    def build() -> object:
        train = prepare(config, ()).task.train
        assert isinstance(train, PipelineDataset)
        return train.pipeline

    connect(num_processes=1)
    coming = digests(build, stops)
    found, deadline = [next(coming)], time.monotonic() + seconds
    found += itertools.takewhile(
        lambda _: time.monotonic() < deadline, itertools.islice(coming, most - 1)
    )
    Path(output).write_text(json.dumps(found))


if __name__ == "__main__":
    child.serve(read)
