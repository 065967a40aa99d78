import bz2
import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile
import zipfile
import zlib

import jax.numpy as jnp
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data.changes import watch
from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import fingerprint
from jaxresume.data.formats import require_known_format, warn_of_unknown_format
from jaxresume.data.signatures import archive_name
from jaxresume.messages import log

TEXT = "".join(f"Line {number * 7919} of a naïve story, 物語.\n" for number in range(600))
TOKENS = 300 + 37 * np.arange(1000)


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(log, "warning", found.append)
    return found


def written(path, content):
    path.write_bytes(content)
    return path


def as_tar(content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        entry = tarfile.TarInfo("a.txt")
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def as_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", content)
    return buffer.getvalue()


ARCHIVES = {
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "lzma": lambda content: lzma.compress(content, lzma.FORMAT_ALONE),
    "bzip2": bz2.compress,
    "tar": as_tar,
    "zip": as_zip,
}
IN_DOUBT = {
    **{f"the {kind} format": ARCHIVES[kind](TEXT.encode()) for kind in ("xz", "bzip2", "tar")},
    "the pickle format": pickle.dumps(TEXT, protocol=4),
    "is UTF-16 text": TEXT.encode("utf-16"),
    "is UTF-32 text": TEXT.encode("utf-32"),
    "If it is UTF-16": TEXT.encode("utf-16-be"),
    "no header": zlib.compress(TEXT.encode()),
    "data.format .* uint16": TOKENS.astype("<u2").tobytes(),
    "data.format .* uint32": TOKENS.astype("<u4").tobytes(),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 99,
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_is_named_by_its_first_bytes(kind):
    assert archive_name(ARCHIVES[kind](TEXT.encode())[:512]) == kind
    assert archive_name(TEXT.encode()) is None


@pytest.mark.parametrize("message", IN_DOUBT)
def test_what_is_not_text_is_refused_for_a_new_run_and_still_opens_as_bytes(
    tmp_path, warnings, message
):
    path = written(tmp_path / "train", IN_DOUBT[message])
    source = open_source(path)
    with pytest.raises(jr.Refused, match=message):
        require_known_format(source)
    assert source[0]["tokens"].tobytes() == IN_DOUBT[message][:129]
    for _ in range(2):
        warn_of_unknown_format(source)
    assert [str(path) in warning for warning in warnings] == [True]
    as_bytes = open_source(path, format="bytes")
    require_known_format(as_bytes)
    assert fingerprint(as_bytes) == fingerprint(source)


def test_one_file_in_doubt_is_found_in_a_folder_and_in_a_mixture(tmp_path):
    written(tmp_path / "a.txt", TEXT.encode())
    written(tmp_path / "b.txt", lzma.compress(TEXT.encode()))
    mixture = jr.Mixture({"a": tmp_path / "a.txt", "b": tmp_path}, {"a": 1, "b": 1})
    with pytest.raises(jr.Refused, match=r"b\.txt is in the xz format"):
        require_known_format(open_source(mixture))


@pytest.mark.parametrize(
    "text",
    [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), "\x1b[1mbold\x1b[0m\f\t" * 99, "物" * 9001],
    ids=["plain", "marked", "windows", "terminal", "cut inside a character"],
)
def test_text_raises_no_concern(tmp_path, warnings, text):
    require_known_format(open_source(written(tmp_path / "a.txt", text.encode() + b"\0\x1a")))
    assert warnings == []


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("train.jsonl", json.dumps({"text": TEXT}).encode(), "prepare"),
        ("train.txt", b'{"text": "a"}\n' * 99, "prepare"),
        ("train.csv", b"id,text\n" + b"1,a\n" * 99, "prepare"),
        ("old.txt", "naïve text ".encode("latin-1") * 99, "not UTF-8"),
    ],
    ids=["jsonl", "jsonl by content", "csv", "latin-1"],
)
def test_text_that_may_not_be_meant_gets_one_warning(tmp_path, warnings, name, content, advice):
    written(tmp_path / name, content)
    written(tmp_path / f"z-{name}", content)
    require_known_format(open_source(tmp_path, format="bytes"))
    assert warnings == []
    iter(jr.Stream(tmp_path, batch_size=1)).close()
    [warning] = warnings
    assert advice in warning
    assert str(tmp_path / name) in warning


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("format", ["uint16", "uint32"])
def test_bare_token_files_are_one_corpus(tmp_path, monkeypatch, warnings, format, in_memory):
    if not in_memory:
        monkeypatch.setattr(watch, "SMALL_UP_TO", 0)
    # As uint16, the first token has the two bytes that gzip begins with.
    tokens = np.array([35615, *TOKENS], format)
    tokens[:333].tofile(tmp_path / "a.bin")
    tokens[333:].tofile(tmp_path / "b.bin")
    options = {"batch_size": 10, "sequence_length": 100, "shuffle": False, "format": format}
    rows = next(iter(jr.Stream(f"{tmp_path}/*.bin", **options)))["tokens"]
    assert rows.tolist() == [tokens[at : at + 101].tolist() for at in range(0, 1000, 100)]
    assert warnings == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOKENS.astype("<u2").tobytes()[:-1], "not a multiple of 2"),
        (gzip.compress(TOKENS.tobytes()), "the gzip format"),
        (struct.pack("<256i", 20240522, 1, *[0] * 254), "llm.c multiple-choice"),
        (TEXT.encode(), "is text"),
    ],
    ids=["cut", "gzip", "HellaSwag", "text"],
)
def test_what_cannot_be_bare_tokens_is_refused(tmp_path, content, message):
    with pytest.raises(jr.Refused, match=message):
        open_source(written(tmp_path / "train", content), format="uint16")


def test_uint32_read_as_uint16_gets_a_warning(tmp_path, warnings):
    TOKENS.astype("<u4").tofile(tmp_path / "a.bin")
    require_known_format(open_source(tmp_path / "a.bin", format="uint16"))
    assert "probably holds uint32" in warnings[0]


def test_each_source_of_a_mixture_may_have_its_own_format(tmp_path):
    TOKENS.astype("<u2").tofile(tmp_path / "a.bin")
    TOKENS.astype("<u4").tofile(tmp_path / "b.bin")
    paths = {"a": tmp_path / "a.bin", "b": tmp_path / "b.bin"}
    mixed = open_source(jr.Mixture(paths, {"a": 1, "b": 1}, {"b": "uint32"}), 2, format="uint16")
    assert [one[0]["tokens"].tolist() for one in mixed.members.values()] == [[300, 337, 374]] * 2
    with pytest.raises(jr.Refused, match="Did you mean uint16"):
        jr.Stream(tmp_path / "a.bin", batch_size=1, format="unit16")


def test_a_new_run_is_refused_and_one_that_began_on_the_bytes_resumes(tmp_path, run_dir, warnings):
    TOKENS.astype("<u2").tofile(path := tmp_path / "train.bin")

    def train(directory, steps, format):
        stream = jr.Stream(path, batch_size=4, sequence_length=8, format=format)
        with jr.Run(directory, {"sum": jnp.int32(0)}, stream, steps=steps) as run:
            for batch in run:
                run.state = {"sum": run.state["sum"] + batch["tokens"].astype(int).sum()}
        return int(run.state["sum"])

    with pytest.raises(jr.Refused, match=r"data\.format"):
        train(run_dir, 2, "auto")
    assert not run_dir.exists()
    train(run_dir, 2, "bytes")
    with pytest.raises(jr.Refused, match="training data has changed"):
        train(run_dir, 4, "uint16")
    assert train(run_dir, 4, "auto") == train(tmp_path / "baseline", 4, "bytes")
    assert sum("train.bin is not text" in warning for warning in warnings) == 1
