"""From what the user passes as data to a `Dataset`."""

from jaxresume.data.stream import Stream
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.run.datasets.protocol import Dataset
from jaxresume.run.datasets.stream import StreamDataset


def as_dataset(given: object, train: object = None) -> Dataset:
    """Wrap a `Stream` or a pipeline. For evaluation data, `train` is the run's opened source."""
    if isinstance(given, Stream):
        return StreamDataset(given, train)
    return given if isinstance(given, PipelineDataset) else PipelineDataset(given)
