"""However a text was saved it gives the same tokens, and bad input is named."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from jaxresume.data.prepare import json_records, pieces
from jaxresume.data.prepare.bad_records import MAX_CHARACTERS
from jaxresume.data.prepare.prepare import prepare
from jaxresume.errors import Refused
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
FORMS = {
    ".txt": "\n".join(TEXTS) + "\n",
    ".JSONL": jsonl(TEXTS),
    ".json": "[\n" + ",\n".join(jsonl(TEXTS).splitlines()) + "\n]\n",
    ".csv": "text,id\n" + "".join(f"{text},7\n" for text in TEXTS),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("suffix", FORMS)
def test_every_way_to_save_a_file_gives_the_same_documents(tmp_path, suffix, how):
    text = FORMS[suffix]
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
    monkeypatch.setattr(pieces, "CUT_AT", 50_000)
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


def archive(mode):
    content = io.BytesIO()
    if mode == "zip":
        with zipfile.ZipFile(content, "w") as packed:
            packed.writestr("a.txt", "text")
    else:
        with tarfile.open(fileobj=content, mode=mode) as packed:
            packed.addfile(tarfile.TarInfo("a.txt"))
    return content.getvalue()


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 2**16])
def test_an_array_gives_the_same_wherever_its_chunks_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_records, "_CHUNK", chunk)
    content = ' [{"text":"a]\\"}, ","n":[1,{}]},1.5e+10 ,\n{"text":"\\ud83d\\udc08"},-12345]'
    found = prepare([write(tmp_path / "a.json", content)], str(tmp_path / "out"), skip_bad=True)
    assert (texts_in(tmp_path / "out"), found.skipped) == (['a]"}, ', "🐈"], 2)


def test_an_array_on_one_line_is_read_in_bounded_memory(tmp_path):
    peaks = []
    for count in (1100, 11_000):
        expected = [f"{number:>999}" for number in range(count)]
        name = write(tmp_path / f"{count}.json", json.dumps([{"text": x} for x in expected]))
        tracemalloc.start()
        prepare([name], f"{name}.out")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert texts_in(f"{name}.out") == expected
    assert peaks[1] < 1.5 * peaks[0]


RECORDS = [{"text": text} for text in TEXTS]


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_an_array_of_records_in_an_object(tmp_path, indent):
    whole = {"version": 1, "tags": ["a"], "about": {"x": [{}]}, "data": RECORDS, "next": None}
    assert read(tmp_path, "a.json", json.dumps(whole, indent=indent)) == TEXTS
    with pytest.raises(Refused, match="records in both 'data' and 'more'"):
        read(tmp_path / "b", "a.json", json.dumps({**whole, "more": RECORDS}, indent=indent))


def test_records_that_hold_arrays_are_still_json_lines(tmp_path):
    record = json.dumps({"pages": RECORDS, "text": "own"})
    assert read(tmp_path / "alone", "a.json", record) == ["own"]
    for first in (json.dumps({"pages": RECORDS}), record[:-9]):
        folder = tmp_path / str(len(first))
        assert read(folder, "a.jsonl", f"{first}\n{record}\n", skip_bad=True) == ["own"]
    with pytest.raises(Refused, match="line 1: a JSON value begins here and goes on"):
        read(tmp_path, "a.json", json.dumps(RECORDS[0], indent=1))


def test_the_progress_through_parquet_reaches_its_size(tmp_path):
    name, seen = write(tmp_path / "a.parquet", parquet(TEXTS)), []
    prepare([name], str(tmp_path / "out"), on_progress=seen.append)
    read = [now.bytes_read for now in seen]
    assert read == sorted(read)
    assert read[-1] == len(parquet(TEXTS))


def test_an_array_of_strings(tmp_path):
    with pytest.raises(Refused, match="Leave out --field"):
        read(tmp_path, "a.json", json.dumps(TEXTS), field="text")
    assert read(tmp_path, "a.json", json.dumps(TEXTS)) == TEXTS


@pytest.mark.parametrize(
    "content",
    [jsonl(TEXTS), FORMS[".json"], FORMS[".csv"], parquet(TEXTS)],
    ids=["lines", "array", "table", "parquet"],
)
def test_field_finds_records_under_any_file_name(tmp_path, logged, content):
    assert read(tmp_path, "part-0.txt", content, field="text") == TEXTS
    assert not logged


@pytest.mark.parametrize("suffix", [".JSONL", ".csv"])
def test_records_in_a_txt_file_stay_lines_without_field_but_not_in_silence(
    tmp_path, logged, suffix
):
    assert read(tmp_path, "a.txt", FORMS[suffix]) == FORMS[suffix].splitlines()
    assert "read as plain text. Give --field" in logged[0]


@pytest.mark.parametrize(
    ("name", "flags", "unused"),
    [
        ("a.txt", {"field": "text"}, "--field"),
        ("a.txt", {"field": "body", "document": "line"}, "--field"),
        ("a.JSONL", {"document": "line"}, "--document"),
        ("a.json", {"document": "file"}, "--document"),
        ("a.csv", {"field": "text", "document": "file"}, "--document"),
        ("a.parquet", {"document": "paragraph"}, "--document"),
    ],
)
def test_a_flag_that_does_not_apply_to_a_file_is_named(tmp_path, logged, name, flags, unused):
    assert read(tmp_path, name, FORMS.get(name[1:]) or parquet(TEXTS), **flags) == TEXTS
    assert [line.partition(" on ")[0] for line in logged] == [f"{unused} has no effect"]


LONG = b"x" * (2 * MAX_CHARACTERS + 5)
SKIPPED = [
    ("a.txt", b"a\n\xe9\n\0\n" + LONG + b"\nb\n", 3, "line 2"),
    ("a.txt", b"a\n" + bytes(50_000) + b"\nb\n\n", 1, "line 2"),
    (
        "a.jsonl",
        b'[1]\n{"text": "a"}\nnull\n{}\n{"text": "\\ud83d"}\n{\n{"text": "b"}',
        5,
        "line 1",
    ),
    (
        "a.json",
        b'[{"text": "a"},\n{"text": "\xe9"}, {"text": 1}, {"text": "b"}]',
        2,
        "line 2, record 2",
    ),
    ("a.csv", b'id,text\n1,a\n2,"\xe9\n3,x"\n4\n5,x,y\n6,"x"y\n7,b\n', 4, "line 3"),
    ("a.parquet", parquet(pa.array([b"a", None, b"\xe9", b"b"]).view(pa.string())), 2, "row 2"),
]


@pytest.mark.parametrize(
    ("name", "content", "count", "first"), SKIPPED, ids=[each[0] for each in SKIPPED]
)
def test_skip_bad_counts_and_names_the_first(tmp_path, logged, name, content, count, first):
    name, out = write(tmp_path / name, content), str(tmp_path / "out")
    with pytest.raises(Refused, match=f"{first}: .* give --skip-bad"):
        prepare([name], out)
    assert prepare([name], out, skip_bad=True).skipped == count
    assert texts_in(out) == ["a", "b"]
    assert logged[-1].startswith(f"skipped {count} bad record")
    assert f"The first is {name}, {first}: " in logged[-1]


def test_skip_bad_keeps_the_rest_of_a_paragraph(tmp_path):
    found = read(tmp_path, "a.txt", b"a\n\xe9\nb\n\nc", document="paragraph", skip_bad=True)
    assert found == ["a\nb", "c"]


def test_skip_bad_does_not_pass_over_a_wrong_or_broken_file(tmp_path):
    cases = {
        "line 1: .* not valid UTF-8": ("a.txt", random.Random(0).randbytes(10**5)),
        "cut short": ("a.jsonl.gz", gzip.compress(MANY * 2)[:-99]),
        "even with --skip-bad": ("a.json", '[{"text": "a"}, {"te'),
        "skipped 3 bad records.* no field 'text'": ("a.jsonl", jsonl(TEXTS, "body")),
    }
    for message, (name, content) in cases.items():
        with pytest.raises(Refused, match=message):
            read(tmp_path, name, content, skip_bad=True)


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
    ("a.json", b'[\n{"text": "a"},\n{"text": null}]', "line 3, record 2: 'text' is null"),
    ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "line 3: .* cut short"),
    ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: bad JSON"),
    ("a.json", b'[\n{"text":\n oops}]', "line 3: bad JSON"),
    ("a.json", b'[\n{"text": "a"}]\n[]', "line 3: there is more after the array"),
    ("a.json", b'[{"text": "a' + b"a" * 2 * MAX_CHARACTERS, "line 1: .* limit of 10,000,000"),
    ("a.zip", archive("zip"), "in the zip format. Unpack"),
    ("a.txt", archive("zip"), "is in the zip format"),
    ("a.xlsx", archive("zip"), "a spreadsheet.* as CSV"),
    ("a.tar", archive("w"), "in the tar format"),
    ("a.tgz", archive("w:gz"), "is in the tar format"),
    ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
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


@pytest.mark.parametrize("suffix", [".csv", ".json"])
def test_a_folder_gives_its_tables_or_arrays_only_if_it_has_no_other_data(tmp_path, logged, suffix):
    write(tmp_path / f"in/a{suffix}", FORMS[suffix])
    prepare([str(tmp_path / "in")], str(tmp_path / "alone"))
    assert texts_in(tmp_path / "alone") == TEXTS
    write(tmp_path / "in/b.txt", "b")
    prepare([str(tmp_path / "in")], str(tmp_path / "beside"))
    assert texts_in(tmp_path / "beside") == ["b"]
    assert f"a{suffix}: not .txt" in logged[0]


def test_no_input_and_no_text_are_refused(tmp_path):
    with pytest.raises(Refused, match="No such file or folder"):
        prepare([str(tmp_path / "*.txt")], str(tmp_path / "out"))
    with pytest.raises(Refused, match=r"has no \.txt"):
        prepare([str(tmp_path)], str(tmp_path / "out"))
    with pytest.raises(Refused, match="There is no text"):
        read(tmp_path, "a.txt", "\n \n")
