"""Data files that change while they are read."""

import contextlib
import os
import shutil
import signal
from types import SimpleNamespace

import grain
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import jaxresume as jr
from jaxresume.data import named_files
from jaxresume.data.changes import watch
from tests.support.configs import mlp_config
from tests.support.runs import assert_same_run

ROWS = np.arange(64 * 8, dtype=np.uint16).reshape(64, 8)


def as_record(record, _):
    return {"x": np.frombuffer(record, np.uint16)}


def write_array_records(folder, count):
    for shard, rows in enumerate(np.split(ROWS, count)):
        writer = ArrayRecordWriter(f"{folder}/a.array_record-{shard}-of-{count}", "group_size:1")
        for row in rows:
            writer.write(row.tobytes())
        writer.close()
    return sorted(folder.iterdir())


class OwnSource:
    def __init__(self, path):
        self.arrays = {"x": np.load(path, mmap_mode="r")}

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, number):
        return {"x": self.arrays["x"][number]}


def make(kind, folder):
    """A source of this kind, the options to read it with, and one of its files."""
    file, options = folder / "x.npy", {}
    if kind in ("text", "bare tokens", "token shards"):
        parts = np.array_split(ROWS.ravel(), 1 if kind == "bare tokens" else 7)
        for number, part in enumerate(parts):
            part.tofile(file := folder / f"{number}.bin")
        source, options = folder, {"sequence_length": 7}
        options["format"] = "bytes" if kind == "text" else "uint16"
    elif kind == "array records":
        source, options, file = folder, {"transform": as_record}, write_array_records(folder, 8)[5]
    elif kind in ("dataset", "dataset by records"):
        import datasets

        columns = {"x": list(ROWS), **({"text": ["a"] * 64} if kind != "dataset" else {})}
        datasets.Dataset.from_dict(columns).save_to_disk(folder, num_shards=8)
        source, file = folder, folder / "data-00005-of-00008.arrow"
        options = {} if kind == "dataset" else {"transform": lambda record, _: {"x": record["x"]}}
    elif kind in ("windows", "documents"):
        source = folder / "store"
        shutil.copytree(f"{os.path.dirname(__file__)}/../fixtures/tokens-1/store/train", source)
        file = source / ("tokens.bin" if kind == "windows" else "ends.bin")
        options = {"packing": kind, "sequence_length": 8}
    else:
        np.save(file, ROWS)
        source = {
            "npy": lambda: file,
            "column": lambda: {"x": file},
            "memmap": lambda: {"x": np.load(file, mmap_mode="r")},
            "view of a writable memmap": lambda: {"x": np.asarray(np.load(file, "r+"))[::-1]},
            "own source": lambda: grain.MapDataset.source(OwnSource(file)).map(dict),
            "mixture": lambda: jr.Mixture({"a": {"x": ROWS}, "b": {"x": file}}, {"a": 1, "b": 1}),
        }[kind]()
    return SimpleNamespace(source=source, options=options, file=file)


KINDS = [
    *("npy", "column", "memmap", "view of a writable memmap", "own source", "mixture"),
    *("text", "bare tokens", "token shards", "windows", "documents", "array records"),
    *("dataset", "dataset by records"),
]


def other_content(file):
    content = bytearray(file.read_bytes())
    content[-20] ^= 1
    return content


def overwrite(file):
    file.write_bytes(other_content(file))


def overwrite_and_keep_the_time(file):
    before = file.stat()
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(file):
    os.truncate(file, 0)


def replace(file):
    file.with_name(".new").write_bytes(other_content(file))
    os.replace(file.with_name(".new"), file)


def move_and_overwrite(file):
    overwrite(file.rename(file.with_name(".moved")))


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    monkeypatch.setattr(named_files, "WHOLE_UP_TO", 0)
    if request.param == "large":
        monkeypatch.setattr(watch, "SMALL_UP_TO", 0)
    return request.param


def batches_of(data, **options):
    stream = jr.Stream(data.source, batch_size=8, **{"prefetch": 0, **data.options, **options})
    return contextlib.closing(iter(stream))


def assert_stops_before_a_changed_batch(data, change, **options):
    with batches_of(data, **options) as batches:
        expected = [next(batches) for _ in range(24)]
    found = []
    with batches_of(data, **options) as batches:
        found.append(next(batches))
        change(data.file)
        with pytest.raises(jr.Refused, match=f"{data.file.name} has changed"):
            found.extend(next(batches) for _ in range(23))
    np.testing.assert_equal(found, expected[: len(found)])


@pytest.mark.parametrize("change", [overwrite, truncate])
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_is_named_and_gives_no_batch(tmp_path, size, kind, change):
    assert_stops_before_a_changed_batch(make(kind, tmp_path), change)


@pytest.mark.parametrize("change", [replace, overwrite_and_keep_the_time])
def test_other_ways_to_change_a_file(tmp_path, size, change):
    assert_stops_before_a_changed_batch(make("npy", tmp_path), change, prefetch=2)


def test_a_mapped_file_is_still_watched_after_a_rename(tmp_path):
    assert_stops_before_a_changed_batch(make("own source", tmp_path), move_and_overwrite, readers=3)


@pytest.mark.process
def test_a_change_is_noticed_with_reader_processes(tmp_path):
    data = make("array records", tmp_path)
    with batches_of(data, reader_processes=True) as batches:
        next(batches)
        truncate(data.file)
        with pytest.raises(jr.Refused, match=f"{data.file.name} has changed"):
            [next(batches) for _ in range(8)]


@pytest.mark.parametrize("kind", ["npy", "own source", "text", "windows"])
def test_the_same_content_costs_nothing(tmp_path, size, kind):
    data = make(kind, tmp_path)
    spare = tmp_path / ".spare"
    changes = [
        lambda: data.file.chmod(0o600),
        lambda: data.file.rename(spare),
        lambda: spare.rename(data.file),
        lambda: os.replace(shutil.copy2(data.file, spare), data.file),
    ]
    if size == "small":
        changes += [data.file.touch, lambda: data.file.write_bytes(data.file.read_bytes())]
    changes.append(data.file.unlink)
    with batches_of(data) as batches:
        expected = [[next(batches) for _ in range(16)] for _ in changes]
    with batches_of(data) as batches:
        for change, wanted in zip(changes, expected, strict=True):
            change()
            np.testing.assert_equal([next(batches) for _ in wanted], wanted)


def test_a_touch_of_large_data_cannot_be_told_from_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "SMALL_UP_TO", 0)
    assert_stops_before_a_changed_batch(make("npy", tmp_path), lambda file: file.touch())


def test_a_file_that_is_changed_and_changed_back_during_a_read_is_read_again(tmp_path):
    np.save(file := tmp_path / "x.npy", ROWS)

    class Disturbed(OwnSource):
        disturbed = False

        def __getitem__(self, number):
            if self.disturbed:
                return super().__getitem__(number)
            self.disturbed = True
            np.save(file, ROWS + 1)
            record = {"x": np.array(self.arrays["x"][number])}
            np.save(file, ROWS)
            return record

    with batches_of(SimpleNamespace(source=Disturbed(file), options={}), shuffle=False) as batches:
        assert next(batches)["x"].tolist() == ROWS[:8].tolist()


def test_a_window_that_ends_in_the_next_file_checks_that_file(tmp_path, size):
    for number, part in enumerate(np.split(ROWS.ravel(), 8)):
        part.tofile(tmp_path / f"{number}.bin")
    options = {"sequence_length": 8, "format": "uint16", "shuffle": False}
    with batches_of(SimpleNamespace(source=tmp_path, options=options)) as batches:
        np.zeros(64, np.uint16).tofile(tmp_path / "1.bin")
        with pytest.raises(jr.Refused, match=r"1\.bin has changed"):
            next(batches)


@pytest.mark.parametrize("part", ["train", pytest.param("eval", marks=pytest.mark.full)])
def test_a_run_stops_and_resumes_on_the_same_bits_once_the_file_is_back(tmp_path, run_dir, part):
    config = {**mlp_config(tmp_path), "checkpoint": {"every_steps": 2}}
    (folder := tmp_path / "columns").mkdir()
    arrays = dict(np.load(config["data"][part]))
    for key, array in arrays.items():
        np.save(folder / key, array)
    config["data"][part] = str(folder)

    def on_step(progress):
        if progress.step == 3:
            np.save(folder / "x.npy", arrays["x"] + 1)

    with pytest.raises(jr.Refused, match=r"x\.npy has changed"):
        jr.train(config, on_step=on_step)
    np.save(folder / "x.npy", arrays["x"])
    jr.train(config)
    jr.train(config, [f"run_dir={tmp_path}/baseline"])
    assert_same_run(run_dir, tmp_path / "baseline")


CUT_DURING_A_READ = """
import os, sys, numpy as np, jaxresume as jr
watched, other = sys.argv[1:3]
unwatched = np.load(other, mmap_mode="r")

class Source:
    x = None
    def __len__(self):
        return len(self.x)
    def __getitem__(self, number):
        os.truncate(sys.argv[3], 0)
        return {"x": self.x[number] + unwatched[number]}

source = Source()
source.x = np.load(watched, mmap_mode="r")
next(iter(jr.Stream(source, batch_size=2)))
"""


@pytest.mark.process
def test_a_mapped_file_that_is_cut_in_the_middle_of_a_read_is_named(processes, tmp_path):
    paths = [str(tmp_path / "x.npy"), str(tmp_path / "other.npy")]
    for cut, code in zip(paths, (2, -signal.SIGBUS), strict=True):
        for path in paths:
            np.save(path, ROWS)
        err = processes.python("-c", CUT_DURING_A_READ, *paths, cut).ends(code).err
        assert ("x.npy has changed" in err) == (code == 2)
