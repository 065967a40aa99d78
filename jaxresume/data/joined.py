"""Several files without headers as one flat array, read on demand."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from jaxresume.data.changes.file import WatchedFile
from jaxresume.errors import ReadFailed, Refused


class JoinedFiles:
    """The values in `files`, end to end. Each file holds a whole number of them."""

    def __init__(self, files: Sequence[WatchedFile], dtype: np.dtype) -> None:
        self._files, self.dtype = files, dtype
        self._starts = np.cumsum([0, *(file.size for file in files)])
        self.nbytes = int(self._starts[-1])
        self.shape: tuple[int, ...] = (self.nbytes // dtype.itemsize,)

    def __getitem__(self, rows: slice) -> np.ndarray:
        at, stop = (index * self.dtype.itemsize for index in rows.indices(self.shape[0])[:2])
        data = bytearray()
        while at < stop:
            number = int(np.searchsorted(self._starts, at, side="right")) - 1
            count = min(stop, int(self._starts[number + 1])) - at
            piece = self._files[number].read(at - int(self._starts[number]), count)
            if len(piece) < count:
                raise Refused(f"{self._files[number].path} became shorter while it was being read.")
            data += piece
            at += count
        return np.frombuffer(data, self.dtype)

    def windows_in_files(self, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each file, the first and the last window of `length` + 1 values that reads it."""
        windows = (self._starts // self.dtype.itemsize - 1) // length
        return windows[:-1], windows[1:]


def read_whole(files: Sequence[Path], dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(b"".join(read_part(file, 0, -1) for file in files), dtype)


def read_part(file: Path, at: int, count: int) -> bytes:
    try:
        with file.open("rb") as stream:
            stream.seek(at)
            return stream.read(count)
    except OSError as error:
        raise ReadFailed(f"Could not read {file}: {error.strerror}.") from error
