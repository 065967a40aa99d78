"""From what the user passes as data to a `Dataset`."""

from jaxresume.data.stream import Stream
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.datasets.protocol import Dataset
from jaxresume.run.datasets.stream import StreamDataset


def as_dataset(given: object) -> Dataset:
    if isinstance(given, Stream):
        return StreamDataset(given)
    return given if isinstance(given, PipelineDataset) else PipelineDataset(given)
