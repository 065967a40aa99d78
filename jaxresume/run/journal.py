"""JSON lines in step order, in files of a thousand steps.

So any step is found by its number, and a store that cannot append rewrites only a small file.
"""

import collections
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from jaxresume.messages import log
from jaxresume.storage import bucket, documents, files
from jaxresume.storage.files import Path

Line = dict[str, Any]

_STEPS_PER_FILE = 1000
_READ_AT_ONCE = 8
_SUFFIX = ".jsonl"
_HEADER = json.dumps({"format": documents.FORMAT}).encode() + b"\n"
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Form(NamedTuple):
    """How lines are stored. The name and the header go by a file's first step."""

    name: Callable[[int], str]
    header: Callable[[int], bytes]
    encode: Callable[[Line], bytes]


_JSON = Form(
    lambda first: f"{first}{_SUFFIX}",
    lambda _: _HEADER,
    lambda line: _encode(line).encode() + b"\n",
)


class Writer:
    """One thread adds at a time, and never waits for a sync; any thread may sync meanwhile."""

    def __init__(self, folder: Path, form: Form = _JSON) -> None:
        self._folder, self._form = folder, form
        self._first = -1
        # Lines go to the last. Those before it are full, and are being closed in the background.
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


def read(folder: Path, first: int = 0, last: int | None = None) -> Iterator[Line]:
    """The lines of steps `first` to `last`, reading no file that lies outside them."""
    start = file_of(first)
    alone = last is not None and file_of(last) == start
    paths = [
        folder / f"{number}{_SUFFIX}"
        for number in ([start] if alone else files.numbered(folder, _SUFFIX))
        if number >= start and (last is None or number <= last)
    ]
    for path, content in zip(paths, _contents(paths), strict=True):
        for line in _lines(path, content):
            if line["step"] >= first and (last is None or line["step"] <= last):
                yield line


def read_last(folder: Path) -> Line | None:
    for number in reversed(files.numbered(folder, _SUFFIX)):
        path = folder / f"{number}{_SUFFIX}"
        if lines := _lines(path, files.read(path)):
            return lines[-1]
    return None


def file_of(step: int) -> int:
    """The first step of the file that holds `step`."""
    return step - step % _STEPS_PER_FILE


def _contents(paths: list[Path]) -> Iterator[bytes | None]:
    """Several at a time from a bucket, where each costs a round trip."""
    if len(paths) < 2 or not bucket.holds(paths[0]):
        yield from map(files.read, paths)
        return
    for start in range(0, len(paths), _READ_AT_ONCE):
        with ThreadPoolExecutor(_READ_AT_ONCE) as pool:
            contents = pool.map(files.read, paths[start : start + _READ_AT_ONCE])
        yield from contents


def _lines(path: Path, content: bytes | None) -> list[Line]:
    # What follows the last newline was torn by a crash, or is being written right now.
    texts = (content or b"").split(b"\n")[:-1]
    if not texts:
        return []
    try:
        documents.parse(texts[0], path)
    except documents.Malformed:
        log.warning(f"The first line of {path} is damaged.")
    parsed = _parse(b"[" + b",".join(texts[1:]) + b"]") or [_parse(text) for text in texts[1:]]
    lines = [line for line in parsed if isinstance(line, dict) and type(line.get("step")) is int]
    if len(lines) < len(parsed):
        log.warning(f"{len(parsed) - len(lines)} damaged lines of {path} are left out.")
    return lines


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
