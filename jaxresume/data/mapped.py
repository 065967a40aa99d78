"""Extents of local files as one run of bytes, mapped into memory and watched for changes."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from jaxresume.data.changes import watch as watching
from jaxresume.data.changes.watch import Watch
from jaxresume.errors import Refused
from jaxresume.storage.files import reading
from jaxresume.storage.layout import Layout
from jaxresume.storage.ranged import Extent
from jaxresume.storage.remote import Range

T = TypeVar("T")
Bytes = NDArray[np.uint8]

# Linux allows a process 65,530 mappings. More files than this are read with a call for each piece.
_MOST_MAPPED = 16384
_MAP_FIXED = 0x10  # on Linux and on macOS


class LocalBytes:
    """The bytes of the extents. `whole` has them as one array, if they are few or in one file."""

    def __init__(self, extents: Sequence[Extent], watch: Watch) -> None:
        self._layout = Layout(extents)
        self.size = self._layout.size
        paths = [Path(extent.file.path) for extent in self._layout.extents]
        self._is_small = watching.are_small(paths)
        self._is_mapped = not self._is_small and len(paths) <= _MOST_MAPPED
        # With many large files, each read checks only the files that it touches.
        self._checks_itself = not self._is_small and len(paths) > watching.FEW_FILES
        own_watch = Watch() if self._checks_itself else watch
        self._files = own_watch.add(paths, mapped=self._is_mapped, keep_open=not self._is_small)
        self._open()

    def _open(self) -> None:
        extents, layout = self._layout.extents, self._layout
        for file, extent in zip(self._files, extents, strict=True):
            if file.size < extent.start + extent.size:
                raise Refused(f"{file.path} became shorter while it was being read.")
        self._starts = np.array(layout.starts)
        self.whole: Bytes | None = None
        if self._is_small:
            content = watching.read_unchanged(self._files, lambda: self._read_files(0, self.size))
            self.whole = np.frombuffer(content, np.uint8)
        elif self._is_mapped:
            self._region, places = _map_side_by_side([file.path for file in self._files], extents)
            self._shifts = np.array(places) - self._starts[:-1]
            if len(extents) == 1:
                self.whole = self._region[places[0] :][: self.size]

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        numbers = (cut[0] for wanted in ranges for cut in self._layout.cut(*wanted))
        return self._checked(numbers, lambda: [self._read(*wanted) for wanted in ranges])

    def gather(self, starts: NDArray[np.int64], width: int) -> Bytes:
        """The `width` bytes from each start, as rows."""
        numbers = np.searchsorted(self._starts, starts, side="right") - 1
        if self._is_mapped and (starts + width <= self._starts[numbers + 1]).all():
            rows, places = sliding_window_view(self._region, width), starts + self._shifts[numbers]
            return np.asarray(self._checked(numbers.tolist(), lambda: rows[places]))
        content = bytearray().join(self.read([(start, width) for start in starts.tolist()]))
        return np.frombuffer(content, np.uint8).reshape(len(starts), width)

    def in_place(self, start: int, size: int, use: Callable[[Bytes], T]) -> T:
        """Call `use` with these bytes. They are not copied if they are in one mapped file."""
        numbers = [cut[0] for cut in self._layout.cut(start, size)]
        if self._is_mapped and len(numbers) == 1:
            view = self._region[start + self._shifts[numbers[0]] :][:size]
            return self._checked(numbers, lambda: use(view))
        return use(np.frombuffer(self.read([(start, size)])[0], np.uint8))

    def _checked(self, numbers: Iterable[int], read: Callable[[], T]) -> T:
        if not self._checks_itself:
            return read()
        return watching.read_unchanged([self._files[number] for number in set(numbers)], read)

    def _read(self, start: int, size: int) -> bytes:
        if self.whole is not None:
            return self.whole[start : start + size].tobytes()
        if not self._is_mapped:
            return self._read_files(start, size)
        cuts = self._layout.cut(start, size)
        return b"".join([self._region[a + self._shifts[n] :][: b - a].data for n, a, b in cuts])

    def _read_files(self, start: int, size: int) -> bytes:
        parts = []
        for cut in self._layout.cut(start, size):
            file, extent = self._files[cut[0]], self._layout.extent(*cut)
            parts.append(file.read(extent.start, extent.size))
            if len(parts[-1]) < extent.size:
                raise Refused(f"{file.path} became shorter while it was being read.")
        return b"".join(parts)

    def __getstate__(self) -> dict[str, object]:
        return {key: x for key, x in vars(self).items() if key not in ("whole", "_region")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._open()


def _map_side_by_side(paths: list[str], extents: Sequence[Extent]) -> tuple[Bytes, list[int]]:
    """Map all extents into one array, with gaps. Return it and the start of each extent in it."""
    # With one array, a batch is one gather from any number of files. The C library is used
    # because `mmap.mmap` would keep a descriptor open for each file.
    page = mmap.ALLOCATIONGRANULARITY
    sizes = [-(-(extent.start % page + extent.size) // page) * page for extent in extents]
    with reading(paths[0]):
        # Addresses only. When the array is freed, this unmaps the files as well.
        reserved = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    region, places, at = np.frombuffer(reserved, np.uint8), [], 0
    flags = mmap.MAP_SHARED | _MAP_FIXED
    for path, extent, size in zip(paths, extents, sizes, strict=True):
        address, offset = region.ctypes.data + at, extent.start // page * page
        with reading(path), open(path, "rb", buffering=0) as file:
            if _libc_mmap()(address, size, mmap.PROT_READ, flags, file.fileno(), offset) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        places.append(at + extent.start - offset)
        at += size
    return region, places


@functools.cache
def _libc_mmap() -> Callable[[int, int, int, int, int, int], int]:
    pointer, number = ctypes.c_void_p, ctypes.c_int
    arguments = (pointer, ctypes.c_size_t, number, number, number, ctypes.c_int64)
    return ctypes.CFUNCTYPE(pointer, *arguments, use_errno=True)(("mmap", ctypes.CDLL(None)))
