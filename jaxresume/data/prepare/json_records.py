"""The documents in JSON Lines, or in one JSON array of any size, which may lie in an object."""

import collections
import contextlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Literal

from jaxresume.data.prepare.bad_records import MAX_CHARACTERS, TOO_LONG, BadRecord, as_text
from jaxresume.data.prepare.fields import Field, T, no_field
from jaxresume.data.prepare.lines import HEAD_BYTES, TextFile, open_text
from jaxresume.errors import Refused
from jaxresume.storage.streams import Readable

# "wrapped" is one object that holds the array of records, as in {"data": [...]}.
Shape = Literal["lines", "array", "strings", "wrapped"]

_CHUNK = 2**16
_SPREAD = "a JSON value begins here and goes on in the next line, and is no array of records"
_NOT_SPACE = re.compile("[^ \t\n\ufeff]")


def begins_with_object(head: str) -> bool:
    """Whether the text looks like JSON Lines, or like an array of objects."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head))


def shape_of(content: Readable, name: str, head: str, field: str) -> Shape:
    if _is_array(head):
        return "strings" if re.match(r'\s*\[\s*"', head) else "array"
    return "wrapped" if _is_wrapped(content, name, head, field) else "lines"


def _is_wrapped(content: Readable, name: str, head: str, field: str) -> bool:
    """Whether the file is one object, which lacks the field but has an array of records with it."""
    start = _ArrayReader(TextFile(io.StringIO(head), name, "utf-8"))
    try:
        if start.enter_first_array(field) is None or f'"{field}"' not in head:
            return False
    except Refused:
        return False
    with open_text(content, name, HEAD_BYTES) as text:
        lines = (line for line in text.lines(False) if isinstance(line, BadRecord) or line.strip())
        if isinstance(first := next(lines), BadRecord):  # It is too long for JSON Lines.
            return True
        try:
            return field not in json.loads(first) and next(lines, None) is None
        except (ValueError, RecursionError):
            # Either the object goes on in the next line, or this is a bad line among good ones.
            return not _is_object(next(lines, None)) or first.rstrip().endswith("[")


def _is_object(line: object) -> bool:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return isinstance(line, str) and isinstance(json.loads(line), dict)
    return False


def _is_array(head: str) -> bool:
    """Whether the file is one JSON array, and not JSON Lines whose first line is a list."""
    first, _, rest = head.strip().partition("\n")
    if first.startswith("[") and rest:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(first)
            return False
    return first.startswith("[")


def read_json_lines(text: TextFile, field: Field[T]) -> Iterator[T | BadRecord]:
    shape = f'Each line must be one JSON object, such as {{"{field.name}": {field.example}}}.'
    for line in text.lines():
        if isinstance(line, BadRecord):
            yield line
        elif line.strip():
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                problem = _SPREAD if line.rstrip().endswith(("{", "[")) else f"bad JSON ({cause})"
                yield BadRecord(text.where(), f"{problem}. {shape}")
            except (ValueError, RecursionError) as error:
                yield BadRecord(text.where(), f"bad JSON ({error}). {shape}")
            else:
                yield _field_of(record, text.where(), field, shape)


def read_json_array(text: TextFile, field: Field[T], wrapped: bool) -> Iterator[T | BadRecord]:
    shape = f'Each record must be a JSON object, such as {{"{field.name}": {field.example}}}.'
    array = _ArrayReader(text)
    key = array.enter_first_array(field.name) if wrapped else None
    if key is None:
        array.expect("[")
    yield from _elements(array, lambda record, where: _field_of(record, where, field, shape))
    if key is not None and (other := array.leave_object()):
        raise Refused(
            f"{array.where()}: there are records in both {key!r} and {other!r}. Save the array "
            f"that you want in a file of its own, for example with `jq '.[\"{key}\"]'`."
        )
    array.expect_end()


def read_strings(text: TextFile) -> Iterator[str | BadRecord]:
    """An array in which each element is itself a document."""
    array = _ArrayReader(text)
    array.expect("[")
    yield from _elements(array, lambda record, where: as_text(record, where, "it"))
    array.expect_end()


def _elements(
    array: "_ArrayReader", read: Callable[[object, str], T | BadRecord]
) -> Iterator[T | BadRecord]:
    more = not array.take("]")
    for number in itertools.count(1):
        if not more:
            break
        where = f"{array.where()}, record {number}"
        record, spelled = array.value()
        if fault := array.fault(spelled):
            yield BadRecord(where, fault)
        else:
            yield read(record, where)
        if not (more := array.take(",")):
            array.expect("]")


def _field_of(record: object, where: str, field: Field[T], shape: str) -> T | BadRecord:
    if not isinstance(record, dict):
        found = "null" if record is None else f"a {type(record).__name__}"
        return BadRecord(where, f"it holds {found}. {shape}")
    if field.name not in record:
        return BadRecord(where, no_field(field.name, list(record)))
    return field.read(record, where)


class _ArrayReader:
    """Holds one element and a chunk of the text after it, and lets `json` parse the element."""

    def __init__(self, text: TextFile) -> None:
        self._text, self.fault = text, text.fault
        self._decoder = json.JSONDecoder()
        self._buffer, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not white space. It is "" at the file's end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def where(self) -> str:
        self.peek()
        return f"{self._text.name}, line {self._line}"

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def expect(self, character: str) -> None:
        if not self.take(character):
            cause = f"Unexpected {self.peek()!a}" if self.peek() else "The file is cut short"
            raise self._broken(self._line, cause)

    def expect_end(self) -> None:
        if self.peek():
            raise Refused(
                f"{self.where()}: there is more after the array. Keep one array in a file."
            )

    def enter_first_array(self, field: str) -> str | None:
        """Move into an object's first array of objects, and give its key.

        None if there is none, or if `field` comes first: the object is then a record itself.
        """
        self.expect("{")
        return self._enter_next_array(field)

    def leave_object(self) -> str | None:
        """Move past the object's end, unless it has another array of objects: then give its key."""
        key = self._enter_next_array(None) if self.take(",") else None
        if key is None:
            self.expect("}")
        return key

    def _enter_next_array(self, stop_at: str | None) -> str | None:
        while (key := str(self.value()[0])) != stop_at:
            self.expect(":")
            if not self.take("["):
                self.value()
            elif self.peek() == "{":
                return key
            else:
                collections.deque(_elements(self, lambda *_: None), maxlen=0)
            if not self.take(","):
                break
        return None

    def value(self) -> tuple[object, str]:
        """The next element, and the text that spells it."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                cause = error.msg.removesuffix(" at")
                if len(self._buffer) - self._at > MAX_CHARACTERS:
                    raise self._broken(line, f"{cause}, or a record {TOO_LONG}") from None
                if not self._read_more():
                    raise self._broken(line, cause) from None
            except (ValueError, RecursionError) as error:
                raise self._broken(self._line, str(error)) from None
            else:
                spelled = self._buffer[self._at : end]
                # The end of the buffer may have cut a number, as in 1.5e+|10.
                if end + len("e+") < len(self._buffer) or not self._read_more():
                    self._move_to(self._at + len(spelled))
                    return value, spelled

    def _move_to(self, place: int) -> None:
        self._line += self._buffer.count("\n", self._at, place)
        self._at = place

    def _read_more(self) -> bool:
        """Double the buffer, so that a long element is parsed only a few times."""
        kept = self._buffer[self._at :]
        more = self._text.read(max(_CHUNK, len(kept)))
        self._buffer, self._at = kept + more, 0
        return bool(more)

    def _broken(self, line: int, cause: str) -> Refused:
        return Refused(
            f"{self._text.name}, line {line}: bad JSON ({cause}). The rest of the array cannot be "
            "read, even with --skip-bad. Fix the file, or fetch it again."
        )
