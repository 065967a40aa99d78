"""JSON lines in step order, in files of a thousand steps.

A step's number gives its file, and a store that cannot append has only a small file to rewrite.
"""

import collections
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxresume.run.directory import lines
from jaxresume.run.directory.lines import Line as Line
from jaxresume.storage import files
from jaxresume.storage.files import Path

_STEPS_PER_FILE = 1000
_SUFFIX = ".jsonl"


class Form(NamedTuple):
    """How lines are stored. `name` and `header` are functions of a file's first step."""

    name: Callable[[int], str]
    header: Callable[[int], bytes]
    encode: Callable[[Line], bytes]


_JSON = Form(lambda first: f"{first}{_SUFFIX}", lambda _: lines.HEADER, lines.encode)


class JournalWriter:
    """Appends lines to a journal.

    Only one thread may call `add` at a time. Any thread may call `sync`, which never blocks `add`.
    """

    def __init__(self, folder: Path, form: Form = _JSON) -> None:
        self._folder, self._form = folder, form
        self._first = -1
        # Lines go to the last file. The earlier files are full, and are closed in the background.
        self._files: collections.deque[files.Appender] = collections.deque()
        self._flushing = threading.Lock()
        self._failure: Exception | None = None

    def add(self, line: Line) -> None:
        self._raise_failure()
        first = file_of(line["step"])
        if not self._files or first != self._first:
            files.make_folder(self._folder)
            file = files.Appender(self._folder / self._form.name(first))
            self._files.append(file)
            self._first = first
            file.add(self._form.header(first))
            if len(self._files) > 1:
                threading.Thread(target=self._retire, name="jaxresume-journal").start()
        self._files[-1].add(self._form.encode(line))

    def sync(self) -> None:
        with self._flushing:
            self._close_all_but(1)
            self._raise_failure()
            if self._files:
                self._files[0].sync()

    def close(self) -> None:
        with self._flushing:
            self._close_all_but(0)
            self._raise_failure()

    def _retire(self) -> None:
        with self._flushing:
            self._close_all_but(1)

    def _close_all_but(self, count: int) -> None:
        while len(self._files) > count:
            try:
                self._files.popleft().close()
            except Exception as error:
                self._failure = self._failure or error

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure


def read(folder: Path, first: int = 0, last: int | None = None, key: str = "") -> Iterator[Line]:
    """The intact lines of steps `first` to `last`, reading no file that lies outside them.

    With `key`, only the lines that have it. That is much faster if they are few.
    """
    start = file_of(first)
    alone = last is not None and file_of(last) == start
    paths = [
        folder / f"{number}{_SUFFIX}"
        for number in ([start] if alone else files.numbered(folder, _SUFFIX))
        if number >= start and (last is None or number <= last)
    ]
    for path, content in zip(paths, files.read_each(paths), strict=True):
        content = content or b""
        found = lines.decode_with(path, content, key) if key else lines.decode(path, content, first)
        for line in found:
            if last is not None and line["step"] > last:
                return
            if line["step"] >= first:
                yield line


def read_last(folder: Path) -> Line | None:
    for number in reversed(files.numbered(folder, _SUFFIX)):
        path = folder / f"{number}{_SUFFIX}"
        if line := lines.decode_last(path, files.read(path) or b""):
            return line
    return None


def file_of(step: int) -> int:
    """The first step of the file that holds `step`."""
    return step - step % _STEPS_PER_FILE
