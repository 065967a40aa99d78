"""Extents of local files act like the one array that they make up."""

import itertools
import os
import pickle

import numpy as np
import pytest

from jaxresume.data import mapped
from jaxresume.data.changes import watch
from jaxresume.data.joined import Extent, open_array
from jaxresume.data.record_files import open_files
from jaxresume.data.tokens.ends import DocumentEnds
from jaxresume.errors import Refused
from jaxresume.storage import inputs, ranged

VALUES = np.arange(6000, dtype=np.uint32) * 7919
CUTS = [1, 1, 700, 2048, 2049, 5000]


@pytest.fixture(params=["in memory", "mapped", "read by calls"])
def way(request, monkeypatch):
    if request.param != "in memory":
        monkeypatch.setattr(watch, "SMALL_UP_TO", 0)
    if request.param == "read by calls":
        monkeypatch.setattr(mapped, "_MOST_MAPPED", 0)


def shards(folder, values=VALUES, cuts=CUTS):
    """With headers of odd lengths, of which one is longer than a page."""
    headers = [3 + 1500 * number for number in range(len(cuts) + 1)]
    for number, (header, part) in enumerate(zip(headers, np.split(values, cuts), strict=True)):
        (folder / f"{number}.bin").write_bytes(b"h" * header + part.tobytes() + b"end")
    found = inputs.match(str(folder)).files
    return [Extent(file, at, file.size - at - 3) for file, at in zip(found, headers, strict=True)]


@pytest.mark.usefixtures("way")
@pytest.mark.parametrize("cuts", [[], CUTS])
@pytest.mark.parametrize("row_shape", [(), (3, 2)])
def test_every_read_gives_what_numpy_gives(tmp_path, cuts, row_shape):
    opened = open_array(shards(tmp_path, cuts=cuts), np.uint32, watch.Watch(), row_shape)
    same = VALUES.reshape(-1, *row_shape)
    for array in (opened, pickle.loads(pickle.dumps(opened))):
        assert (array.shape, array.nbytes, len(array)) == (same.shape, same.nbytes, len(same))
        for rows in (slice(None), slice(3, 900), slice(5, 5), slice(-4, None), [[0, -1], [5, 341]]):
            np.testing.assert_array_equal(array[rows], same[rows], strict=True)
        for starts in ([10, 900, 20], [0, 110, 695, len(same) - 9]):
            expected = np.stack([same[at : at + 9] for at in starts])
            np.testing.assert_array_equal(array.windows(starts, 9), expected, strict=True)
        runs = array.runs([690, 4, 0], [20, 0, 3])
        np.testing.assert_array_equal(runs, np.concatenate([same[690:710], same[:3]]), strict=True)
        with pytest.raises(IndexError):
            array.windows([len(same) - 8], 9)
        np.testing.assert_array_equal(array.load(), same)


def test_of_many_mapped_files_a_read_checks_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "SMALL_UP_TO", 0)
    array = open_array(shards(tmp_path), np.uint32, watch.Watch())
    os.truncate(tmp_path / "5.bin", 10)
    assert array.windows([5], 2).tolist() == [VALUES[5:7].tolist()]
    for read in (lambda: array.windows([4000], 2), lambda: array[2000:3000]):
        with pytest.raises(Refused, match=r"5\.bin has changed"):
            read()


@pytest.mark.usefixtures("way")
def test_the_ends_of_parts_act_like_those_of_one_store(tmp_path):
    parts = [[3, 4, 9], [], [2], [5, 6], [1, 8], [4]]
    own = np.array([*itertools.chain(*parts)], np.int64)
    counts = [len(part) for part in parts]
    stored = open_array(shards(tmp_path, own, np.cumsum(counts)[:-1]), np.int64, watch.Watch())
    ends = DocumentEnds(stored, counts, [part[-1] if part else 0 for part in parts])
    same = np.array([3, 4, 9, 11, 16, 17, 18, 25, 29])
    for rows in (slice(None), slice(2, 5), -1, np.array([[0, 3], [-1, 6]])):
        np.testing.assert_array_equal(ends[rows], same[rows])
    for side in ("left", "right"):
        values = np.arange(32)
        np.testing.assert_array_equal(
            ends.searchsorted(values, side), same.searchsorted(values, side)
        )


def test_whole_files_are_read_by_number_until_one_changes(tmp_path):
    for name, content in {"a": b"first", "b": b"", "c": b"third"}.items():
        (tmp_path / name).write_bytes(content)
    found = inputs.match(str(tmp_path)).files
    assert ranged.heads(found, 2) == [b"fi", b"", b"th"]
    files = open_files(found, watch.Watch())
    assert files.read([2, 1, 0]) == [b"third", b"", b"first"]
    os.utime(tmp_path / "c", (1, 1))
    with pytest.raises(Refused, match="c has changed"):
        files.read([2])
