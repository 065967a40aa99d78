"""A Hugging Face dataset, as `save_to_disk` leaves it."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxresume import extras
from jaxresume.data.changes.watch import Watch, are_small
from jaxresume.data.sources import Columns, HostBatch, Source, evenly_spaced
from jaxresume.errors import ReadFailed, Refused

_SAMPLED = 64


def is_dataset(folder: Path) -> bool:
    alone = os.path.isfile(folder / "state.json") and os.path.isfile(folder / "dataset_info.json")
    return alone or os.path.isfile(folder / "dataset_dict.json")


def open_dataset(folder: Path, name: str) -> Source:
    """Open a dataset by columns if each column is numbers of one shape, and else by records."""
    if (folder / "dataset_dict.json").is_file():
        splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
        raise Refused(f"{name} holds the splits {', '.join(splits)}. Name one: {name}/{splits[0]}")
    if "::" in str(folder):  # `datasets` would open the folder that is named before it.
        raise Refused(
            f"Cannot open the dataset {name}: its path has '::'. Rename it, or link to it."
        )
    datasets = extras.require("datasets", "datasets", "A Hugging Face dataset")
    watch = Watch()
    try:
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        files = [folder / file["filename"] for file in listed]
        in_memory = are_small(files)
        watch.add(files, mapped=not in_memory)
        dataset = datasets.load_from_disk(str(folder), keep_in_memory=in_memory)
        # Without this dtype, bytes would be widened to 64 bits.
        dataset = dataset.with_format("numpy", dtype=None)
    except UnicodeEncodeError:
        raise Refused(f"Cannot open {name!r}: its path is not UTF-8. Rename it.") from None
    except (ValueError, KeyError, OSError, ReadFailed) as error:
        cause = str(error).rstrip(".")
        raise Refused(f"Cannot open the dataset {name}: {cause}. Save it again.") from error
    if len(dataset) == 0:
        return DatasetRecords(dataset, watch)
    if len(blocks := getattr(dataset.data, "blocks", ())) == len(files):
        ends = np.cumsum([block[0].num_rows for block in blocks])
        watch.set_records([0, *ends[:-1]], ends - 1)
    sample = dataset[evenly_spaced(len(dataset), _SAMPLED)]
    regular = all(
        getattr(column, "dtype", np.dtype("O")).kind in "biuf" for column in sample.values()
    )
    return Table(dataset, sample, name, watch) if regular else DatasetRecords(dataset, watch)


class DatasetRecords:
    """A dataset that is read record by record."""

    def __init__(self, dataset: Any, watch: Watch) -> None:
        self._dataset, self.watch = dataset, watch

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, record: int) -> object:
        return self._dataset[record]

    def __getitems__(self, records: list[int]) -> object:
        return self._dataset.__getitems__(records)


class Table(Columns):
    def __init__(self, dataset: Any, sample: HostBatch, name: str, watch: Watch) -> None:
        self._dataset = dataset
        self._columns = {key: _Column(dataset, key, rows) for key, rows in sample.items()}
        super().__init__(name, self._columns, small_file=False, watch=watch)

    def __len__(self) -> int:
        return len(self._dataset)

    def _gather(self, records: NDArray[np.int64]) -> HostBatch:
        batch = self._dataset[records.tolist()]
        return {key: column.checked(batch[key]) for key, column in self._columns.items()}


class _Column:
    def __init__(self, dataset: Any, key: str, sample: np.ndarray) -> None:
        self._alone, self._key = dataset.select_columns([key]), key
        self.shape, self.dtype = (len(dataset), *sample.shape[1:]), sample.dtype
        self.nbytes = len(dataset) * sample[0].nbytes

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.checked(self._alone[rows][self._key])

    def checked(self, values: np.ndarray) -> np.ndarray:
        if (values.dtype, values.shape[1:]) != (self.dtype, self.shape[1:]):
            raise Refused(
                f"The dataset's column {self._key} is not {self.dtype}{list(self.shape[1:])} in "
                "every record. Pad its rows to one length, and fill in missing values."
            )
        return values
