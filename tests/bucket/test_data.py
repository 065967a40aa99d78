"""Data in a bucket is the data that the same files are on a disk."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxresume.data.files import open_source
from jaxresume.data.fingerprint import fingerprint
from jaxresume.errors import ReadFailed, Refused
from jaxresume.storage import copies
from tests.run.test_without_locks import take_locks_away
from tests.support.bucket import inside


def npy(values):
    """Stored column by column, so that its rows cannot be read in place and it is copied."""
    np.save(content := io.BytesIO(), np.array([values, values]).T)
    return content.getvalue()


def copied(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "claims")
    return sorted(path.name for path in found if path.name != "lock")


@inside
def test_files_folders_and_globs_give_the_same_records(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_PART_BYTES", 500)
    data = tmp_path / "data"
    for name in ("a.txt", "a/b.txt", "a-b/c.md", "a/d/e.txt", ".hidden.txt", ".git/f.txt"):
        (data / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        (data / "text" / name).write_text(name * 9)
    (data / "text/empty.txt").touch()
    (data / "columns").mkdir()
    (data / "columns/README").write_text("no data")
    for name in ("columns/x", "columns/y", "tokens"):
        np.save(data / name, np.arange(99) * len(name))
    np.savez(data / "both", x=np.ones((9, 3)), y=np.arange(9))
    bucket.upload(data, "data")
    names = ["both.npz", "tokens.npy", "columns", "columns/*.npy", "columns/x.npy", "text/a.txt"]
    names += ["text", "text/", "text/*", "text/**", "text/**/*.txt", "t?xt/a*/[bc].*", "text/.h*"]
    for name in names:
        there, here = (open_source(f"{root}/data/{name}", 4) for root in (bucket.url, tmp_path))
        assert fingerprint(there) == fingerprint(here), name
    there, here = (open_source({"x": f"{root}/data/tokens.npy"}) for root in (bucket.url, tmp_path))
    assert fingerprint(there) == fingerprint(here)
    assert "read data/columns/README" not in bucket.requests()


@inside
def test_a_copy_is_used_again_until_the_object_changes(bucket, tmp_path, said):
    source = {"x": f"{bucket.url}/x.npy"}
    bucket.put("x.npy", npy([1, 2]))
    assert [open_source(source)[0]["x"][0] for _ in range(2)] == [1, 1]
    assert len(said) == 1
    bucket.put("x.npy", npy([3, 4]))
    assert open_source(source)[0]["x"][0] == 3
    assert len(list(tmp_path.rglob("x.npy"))) == 1
    bucket.delete("x.npy")
    with pytest.raises(Refused, match=f"No such file or folder: {bucket.url}/x.npy"):
        open_source(source)


@inside
def test_a_cache_with_no_file_locks_downloads_each_generation_once(bucket, tmp_path, monkeypatch):
    take_locks_away(monkeypatch)
    downloads, download = [], copies.download
    monkeypatch.setattr(copies, "download", lambda *given: downloads.append(download(*given)))
    source = {"x": f"{bucket.url}/x.npy"}
    for value in (1, 2):
        bucket.put("x.npy", npy([value, 0]))
        with ThreadPoolExecutor(3) as pool:
            assert [each[0]["x"][0] for each in pool.map(open_source, [source] * 3)] == [value] * 3
        assert len(downloads) == value
    assert copied(tmp_path) == ["x.npy"]


@inside
def test_a_download_that_fails_leaves_no_copy(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_PART_BYTES", 100)
    bucket.put("x.npy", npy(np.arange(99.0)))
    bucket.fault("^read x.npy$", 403, after=3)
    with pytest.raises(ReadFailed, match=f"Could not copy {bucket.url}/x.npy .* HTTP 403"):
        open_source(f"{bucket.url}/x.npy")
    assert copied(tmp_path) == []
    bucket.heal()
    assert open_source(f"{bucket.url}/x.npy")[98]["x"][0] == 98


@inside
def test_missing_and_bad_data_are_named_by_their_url(bucket):
    bucket.put("bad.npz", b"no archive")
    for name in ("none", "none/*.txt", "bad.npz"):
        with pytest.raises(Refused, match=f"{bucket.url}/{name[:4]}"):
            open_source(f"{bucket.url}/{name}")
