import gzip
import os
import pickle

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.data import named_files, sources
from jaxresume.data.changes import watch
from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import difference, fingerprint

X, Y = np.arange(24, dtype=np.float32).reshape(6, 4), np.arange(6)


def everything(source, **options):
    batch = next(iter(jr.Stream(source, batch_size=64, shuffle=False, **options)))
    mask = batch.pop("example_mask")
    return {key: column[mask] for key, column in batch.items()}


def test_every_way_to_store_arrays_reads_alike(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.savez_compressed(tmp_path / "b é.npz", y=Y, x=np.asfortranarray(X).astype(">f4"))
    (tmp_path / "c[1]").mkdir()
    columns = {"x": tmp_path / "c[1]/x.npy", "y": tmp_path / "c[1]/y.npy"}
    np.save(columns["x"], X)
    np.save(columns["y"], Y)
    records = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]
    reference = fingerprint(open_source({"x": X, "y": Y}))
    for source in (tmp_path / "a.npz", tmp_path / "b é.npz", tmp_path / "c[1]", columns, records):
        np.testing.assert_equal(everything(source), {"x": X, "y": Y})
        assert difference(reference, fingerprint(open_source(source))) is None


def test_a_large_npy_file_is_mapped_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "SMALL_UP_TO", 0)
    np.save(tmp_path / "rows.npy", np.zeros((4, 3), np.uint16))
    source = open_source(tmp_path / "rows.npy")
    np.load(tmp_path / "rows.npy", mmap_mode="r+")[2] = 7
    assert source[2]["tokens"].tolist() == [7, 7, 7]


@pytest.mark.parametrize("in_memory", [True, False])
def test_text_is_the_bytes_of_its_files_in_order(tmp_path, monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.setattr(named_files, "WHOLE_UP_TO", 0)
    (tmp_path / "sub").mkdir()
    for name, text in {"sub/c.txt": "hijk", "a.txt": "abcde", "aa.txt": "", "b.txt": "fg"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / ".hidden").write_text("no")

    def rows(path):
        return [bytes(row) for row in everything(path, sequence_length=3)["tokens"]]

    assert rows(tmp_path) == rows(f"{tmp_path}/**/*.txt") == [b"abcd", b"defg", b"ghij"]
    assert rows(tmp_path / "a.txt") == [b"abcd"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_files_get_a_clear_message_and_nothing_is_unpickled(tmp_path):
    trap = Trap(str(tmp_path / "sprung"))
    np.savez(tmp_path / "objects.npz", x=np.array([trap]))
    np.save(tmp_path / "objects.npy", np.array([trap]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(trap))
    np.savez(tmp_path / "cut.npz", x=X)
    os.truncate(tmp_path / "cut.npz", 100)
    (tmp_path / "empty.npy").touch()
    (tmp_path / "empty.txt").touch()
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(os.urandom(999)))
    (tmp_path / "nothing").mkdir()
    messages = {
        "objects.npz": "pickled",
        "objects.npy": "objects",
        "pickle.npy": "pickled",
        "cut.npz": "Cannot use",
        "empty.npy": "Cannot use",
        "empty.txt": "0 tokens",
        "a.txt.gz": "gzip",
        "nothing": "empty",
        "absent.npz": "No such file",
        "a" * 300: "No such file",
        "*.npz": "several",
    }
    for name, message in messages.items():
        with pytest.raises(jr.Refused, match=message):
            open_source(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_one_changed_value_anywhere_in_small_data_is_noticed():
    x = np.zeros((5000, 3))
    before = fingerprint(open_source({"x": x}))
    x[1234, 1] = 1
    assert "other values in x" in difference(before, fingerprint(open_source({"x": x})))
    assert "now has 4999" in difference(before, fingerprint(open_source({"x": x[1:]})))


def test_huge_data_is_known_by_a_bounded_sample():
    def huge(value):
        return open_source({"x": np.broadcast_to(np.uint8(value), (10**12, 8))})

    assert difference(fingerprint(huge(1)), fingerprint(huge(1))) is None
    assert difference(fingerprint(huge(1)), fingerprint(huge(2)))


def test_an_opaque_source_is_known_by_its_values_not_their_addresses():
    def source(last):
        return [
            {"text": "a", "blob": b"b", "handle": object(), "n": n} for n in (*range(999), last)
        ]

    kept = source(0)
    assert difference(fingerprint(kept), fingerprint(source(0))) is None
    assert difference(fingerprint(kept), fingerprint(source(1)))


def test_large_columns_are_checked_as_they_are_read(monkeypatch):
    monkeypatch.setattr(sources, "WHOLE_UP_TO", 0)
    source = open_source({"y": Y})
    source.require("y", range(5), "there are 5 classes")
    assert source[4] == {"y": 4}
    with pytest.raises(jr.Refused, match=r"holds 5, outside 0\.\.4"):
        source[5]
