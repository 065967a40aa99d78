"""However a text was saved it gives the same tokens, and bad input is named."""

import bz2
import gzip
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from jaxresume.errors import Refused
from jaxresume.tools.prepare import texts
from jaxresume.tools.prepare.lines import MAX_CHARACTERS
from jaxresume.tools.prepare.prepare import prepare
from tests.tokens.stores import TEXTS, jsonl, texts_in, write


def parquet(column, name="text"):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(column)), name: column}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def read(folder, name, content, **options):
    prepare([write(folder / name, content)], str(folder / "out"), **options)
    return texts_in(folder / "out")


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\n")).encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "joined": lambda text: text.replace("\n", "\n\ufeff").encode(),
    **{
        code: lambda text, code=code: ("\ufeff" + text.replace("\n", "\r\n")).encode(code)
        for code in ("utf-16-le", "utf-16-be", "utf-32-le")
    },
    ".gz": lambda text: gzip.compress(text.encode("utf-16")),
    ".bz2": lambda text: bz2.compress(text.encode()),
    ".xz": lambda text: lzma.compress(text.encode()),
    ".zst": lambda text: b"".join(map(zstandard.compress, text.encode().splitlines(True))),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("suffix", [".txt", ".JSONL"])
def test_every_way_to_save_a_file_gives_the_same_documents(tmp_path, suffix, how):
    text = "\n".join(TEXTS) + "\n" if suffix == ".txt" else jsonl(TEXTS)
    assert read(tmp_path, f"a{suffix}{how if how[0] == '.' else ''}", SAVED[how](text)) == TEXTS


def test_parquet_with_another_field_and_an_empty_record(tmp_path, logged):
    assert read(tmp_path, "a.parquet", parquet([" ", *TEXTS], "body"), field="body") == TEXTS
    assert "a.parquet: left out 1 of its records" in logged[0]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\n\nc"])],
)
def test_what_a_document_is(tmp_path, unit, expected):
    assert read(tmp_path, "a.txt", "\r\na\r\n b\r\n\r\n \r\nc\r\n\r\n", document=unit) == expected


@pytest.mark.parametrize("unit", ["line", "file"])
def test_ten_times_the_text_takes_no_more_memory(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(texts, "CUT_AT", 50_000)
    peaks = []
    for lines in (1000, 10_000):
        text = "".join(f"{number:>999}\n" for number in range(lines))
        name = write(tmp_path / f"{lines}.txt", text)
        tracemalloc.start()
        prepare([name], f"{name}.out", document=unit)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert "\n".join(texts_in(f"{name}.out")) == text[:-1]
    assert peaks[1] < 1.5 * peaks[0]


GOOD = jsonl(["fine"]).encode()
MANY = jsonl(map(str, range(5000))).encode()
BAD = [
    ("a.jsonl", GOOD + b'\n{"text": "x"\n', "line 3: bad JSON"),
    ("a.jsonl", GOOD + b"[" * 10**5, "line 2: bad JSON"),
    ("a.jsonl", GOOD + b'["x"]\n', "line 2: it holds a list"),
    ("a.jsonl", GOOD + b'{"txt": "x"}\n', "line 2: there is no field 'text'.*Did you mean txt"),
    ("a.jsonl", GOOD + b'{"text": null}\n', "line 2: 'text' is null"),
    ("a.jsonl", GOOD + b'{"text": "\\ud83d"}\n', "line 2: .* surrogate"),
    ("a.jsonl", MANY + b'{"text": "\xe9"}\n', "line 5001: character 11 is not valid UTF-8"),
    ("a.txt", "a\nb\n".encode("utf-16") + b"\x00\xd8c\x00", "line 3: .* not valid UTF-16"),
    ("a.txt", "abc".encode("utf-16-le"), "line 1: .* without a byte-order mark"),
    ("a.txt", b"a\n" + b"b" * (MAX_CHARACTERS + 1), "line 2: .* limit of 10,000,000"),
    ("a.jsonl.gz", gzip.compress(MANY)[:-99], r"line \d+ .* cut short"),
    ("a.jsonl.zst", zstandard.compress(MANY)[:-9], r"line \d+ .* cut short"),
    ("a.parquet", parquet(["a", "b", None]), "row 3: 'text' is null"),
    ("a.parquet", parquet(pa.array([b"a", b"\xe9"]).view(pa.string())), "row 2: .* UTF-8"),
    ("a.parquet", parquet(["a"], "body"), "no field 'text'.*body, id"),
    ("a.parquet", parquet(["a"])[:-9], "no Parquet file"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[each[2] for each in BAD])
def test_bad_input_is_named_and_the_folder_can_be_used_again(tmp_path, name, content, message):
    with pytest.raises(Refused, match=f"{name}.*{message}"):
        read(tmp_path, name, content)
    assert read(tmp_path, "b.jsonl", jsonl(TEXTS, "body"), field="body") == TEXTS


def test_folders_and_globs_are_read_in_order_and_each_file_once(tmp_path, logged):
    for name in ("b.txt", "a/z.txt", "README.md", "info.json", ".git/c.txt"):
        write(tmp_path / name, name)
    names = [str(tmp_path / "*.md"), str(tmp_path), str(tmp_path / "b.txt")]
    for _ in range(2):
        prepare(names, str(tmp_path / "out"))
        assert texts_in(tmp_path / "out") == ["README.md", "a/z.txt", "b.txt"]
    assert "README.md and 1 more: not .txt" in logged[0]
    assert "b.txt is named more than once" in logged[1]


def test_no_input_and_no_text_are_refused(tmp_path):
    with pytest.raises(Refused, match="No such file or folder"):
        prepare([str(tmp_path / "*.txt")], str(tmp_path / "out"))
    with pytest.raises(Refused, match=r"has no \.txt"):
        prepare([str(tmp_path)], str(tmp_path / "out"))
    with pytest.raises(Refused, match="There is no text"):
        read(tmp_path, "a.txt", "\n \n")
