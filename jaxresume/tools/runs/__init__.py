"""Many runs side by side: how each stands, its results, and the settings in which they differ."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from jaxresume.storage.files import PathLike
from jaxresume.tools.runs import finding, problems, reading, settings
from jaxresume.tools.runs.reading import RunRow

# In a bucket, each of a run's small files costs a round trip.
_RUNS_AT_ONCE = 8


def runs(paths: PathLike | Sequence[PathLike]) -> list[RunRow]:
    """A row for each run. A path is a run, or a folder that holds runs at any depth.

    What is wrong with a run is in its `problems`, and is logged. It raises no error.
    """
    places = finding.find([paths] if isinstance(paths, str | os.PathLike) else paths)
    with ThreadPoolExecutor(_RUNS_AT_ONCE, "jaxresume-runs") as pool:
        rows, recorded = zip(*pool.map(reading.read, places), strict=True)
    for row in rows:
        problems.warn_of(row.name, row.problems)
    differing = settings.differing(recorded)
    return [replace(row, settings=own) for row, own in zip(rows, differing, strict=True)]
