"""JAX/Flax training that resumes exactly, however it was stopped."""

import importlib
from typing import TYPE_CHECKING

from jaxresume.errors import Preempted, ReadFailed, Refused, SaveFailed, Stopped

if TYPE_CHECKING:
    from jaxresume.cluster import connect
    from jaxresume.data.images.folder import ImageFolder
    from jaxresume.data.mixture import Mixture
    from jaxresume.data.pipelines.epochs import Epochs
    from jaxresume.data.sampler import IndexSampler
    from jaxresume.data.stream import Stream
    from jaxresume.run.options import Progress
    from jaxresume.run.restore import restore
    from jaxresume.run.run import Run
    from jaxresume.tasks.data import TaskData
    from jaxresume.tasks.family import Family
    from jaxresume.tasks.huggingface.pretrained import Pretrained
    from jaxresume.tasks.stored_as import StoredAs
    from jaxresume.trainer import Result, train
    from jaxresume.training.axes import constrain
    from jaxresume.training.linen import linen
    from jaxresume.training.task import Loss, Task

__all__ = [
    "Epochs",
    "Family",
    "ImageFolder",
    "IndexSampler",
    "Loss",
    "Mixture",
    "Preempted",
    "Pretrained",
    "Progress",
    "ReadFailed",
    "Refused",
    "Result",
    "Run",
    "SaveFailed",
    "Stopped",
    "StoredAs",
    "Stream",
    "Task",
    "TaskData",
    "connect",
    "constrain",
    "linen",
    "restore",
    "train",
]

# Each is imported on first use. Importing JAX takes seconds, and `jaxresume --help` must be quick.
_MODULES = {
    "Epochs": "data.pipelines.epochs",
    "Family": "tasks.family",
    "ImageFolder": "data.images.folder",
    "IndexSampler": "data.sampler",
    "Loss": "training.task",
    "Mixture": "data.mixture",
    "Pretrained": "tasks.huggingface.pretrained",
    "Progress": "run.options",
    "Result": "trainer",
    "Run": "run.run",
    "StoredAs": "tasks.stored_as",
    "Stream": "data.stream",
    "Task": "training.task",
    "TaskData": "tasks.data",
    "connect": "cluster",
    "constrain": "training.axes",
    "linen": "training.linen",
    "restore": "run.restore",
    "train": "trainer",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxresume' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxresume.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
