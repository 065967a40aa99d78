"""The same documents in every kind of file, and limits that make small inputs act as large ones."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from jaxresume.data.prepare import cutting, encoder, tokenizing
from jaxresume.data.tokens.source import open_store
from tests.tokens.stores import jsonl, write

_RANDOM = random.Random(0)
DOCUMENTS = [f"{number} é" + "猫x " * _RANDOM.randrange(12) + "." for number in range(600)]

# The real command with small pieces and frequent saves. At the n-th save it halts.
HALTING = """
import itertools, signal, sys
from jaxresume.cli.main import main
from jaxresume.data.prepare import cutting, encoder, part_writer, tokenizing, writer

cutting.PIECE_CHARACTERS = encoder.PIECE_CHARACTERS = 500
tokenizing.SAVE_TOKENS = 1000
count, halt = itertools.count(1), int(sys.argv.pop(1))

def halting(save):
    def halt_or_save(self, at):
        if next(count) == halt:
            getattr(self, "wait", int)()
            print("halted", flush=True)
            signal.pause()
        save(self, at)
    return halt_or_save

for kind in (writer.GrowingWriter, part_writer.PartWriter):
    kind.save = halting(kind.save)
main()
"""


def small_limits(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_CHARACTERS", 500)
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 500)
    monkeypatch.setattr(tokenizing, "SAVE_TOKENS", 1000)


def _parquet(rows_in_a_group):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": DOCUMENTS}), sink, row_group_size=rows_in_a_group)
    return sink.getvalue().to_pybytes()


_RECORDS = [{"text": text} for text in DOCUMENTS]
# By file name: the content, and --document.
FILES = {
    "lines.txt": ("\n".join(DOCUMENTS), None),
    "crlf.txt": ("\ufeff" + "\r\n\r\n".join(DOCUMENTS), None),
    "cr.txt": ("\r".join(DOCUMENTS), None),
    "utf-16.txt": ("\n".join(DOCUMENTS).encode("utf-16"), None),
    "paragraphs.txt": ("\n \n\n".join(x.replace(" é", "\né") for x in DOCUMENTS), "paragraph"),
    "a.jsonl": (jsonl(DOCUMENTS), None),
    "a.jsonl.gz": (gzip.compress(jsonl(DOCUMENTS).encode()), None),
    "a.txt.zst": (zstandard.compress("\n".join(DOCUMENTS).encode()), None),
    "array.json": (json.dumps(_RECORDS), None),
    "wrapped.json": (json.dumps({"data": _RECORDS}, indent=1), None),
    "a.csv": ("id,text\n" + "".join(f'7,"{text}"\n' for text in DOCUMENTS), None),
    "groups.parquet": (_parquet(70), None),
    "one-group.parquet": (_parquet(1000), None),
}


def one_file(folder, name):
    """Its inputs and flags, and the documents that it must give."""
    content, unit = FILES[name]
    expected = [x.replace(" é", "\né") for x in DOCUMENTS] if unit else DOCUMENTS
    return [write(folder / name, content)], {"document": unit}, expected


def many_files(folder, count=100):
    for number, some in enumerate(np.array_split(DOCUMENTS, count)):
        write(folder / f"in/{number:04}.jsonl", jsonl(some.tolist()))
    return [str(folder / "in")]


def assert_same_batches(one, other, packings=("windows", "masked_windows", "documents"), length=63):
    for packing in packings:
        a, b = (open_store(str(name), length, packing) for name in (one, other))
        assert len(a) == len(b)
        np.testing.assert_equal(a.read(np.arange(len(a))), b.read(np.arange(len(b))))
        assert a.about(len(a) - 1) == b.about(len(b) - 1)
