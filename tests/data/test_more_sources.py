import gzip
import os
import signal
import struct

import numpy as np
import psutil
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import jaxresume as jr
from jaxresume.errors import Error
from tests.support.configs import mlp_config, write_config
from tests.support.runs import ROOT, assert_same_run

IMAGES = np.arange(10 * 4 * 3, dtype="uint8").reshape(10, 4, 3)
LABELS = (np.arange(10) * 1000).astype(">i4")


def everything(source, **options):
    batches = iter(jr.Stream(source, batch_size=5, epochs=1, shuffle=False, **options))
    first, second = batches
    batches.close()
    return {key: np.concatenate([first[key], second[key]]) for key in first}


def as_idx(array, kind):
    return struct.pack(f">HBB{array.ndim}I", 0, kind, array.ndim, *array.shape) + array.tobytes()


def test_idx_files_plain_and_gzipped(tmp_path):
    (tmp_path / "a-images-idx3-ubyte.gz").write_bytes(gzip.compress(as_idx(IMAGES, 0x08)))
    (tmp_path / "a-labels.idx1-ubyte").write_bytes(as_idx(LABELS, 0x0C))
    named = {"x": tmp_path / "a-images-idx3-ubyte.gz", "y": tmp_path / "a-labels.idx1-ubyte"}
    for source in (tmp_path / "a-*", tmp_path, named):
        found = everything(source)
        assert (found["x"].tolist(), found["y"].tolist()) == (IMAGES.tolist(), LABELS.tolist())


@pytest.mark.parametrize(
    "spoil", [lambda b: b[:-1], lambda b: b + b"0", lambda b: b"", lambda b: gzip.compress(b)[:-9]]
)
def test_a_spoilt_idx_file_is_refused(tmp_path, spoil):
    (tmp_path / "a.idx").write_bytes(spoil(as_idx(IMAGES, 0x08)))
    with pytest.raises(jr.Refused, match=r"a\.idx is not a valid IDX file"):
        everything(tmp_path / "a.idx")


@pytest.mark.parametrize("readers", [1, 3])
def test_array_record_shards(tmp_path, readers):
    for shard, images in enumerate(np.split(IMAGES, 2)):
        writer = ArrayRecordWriter(
            f"{tmp_path}/a.array_record-0000{shard}-of-00002", "group_size:1"
        )
        for image in images:
            writer.write(image.tobytes())
        writer.close()

    def decode(record, _):
        return {"x": np.frombuffer(record, "uint8").reshape(4, 3)}

    assert everything(tmp_path, transform=decode, readers=readers)["x"].tolist() == IMAGES.tolist()


def test_a_hugging_face_dataset_on_disk(tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"x": list(IMAGES.reshape(10, -1)), "y": range(10)})
    texts = datasets.Dataset.from_dict({"text": ["a" * count for count in range(10)]})
    datasets.DatasetDict(rows=rows, texts=texts).save_to_disk(tmp_path / "set")
    found = everything(tmp_path / "set/rows")
    assert (found["x"].dtype, found["x"].tolist()) == ("uint8", IMAGES.reshape(10, -1).tolist())
    lengths = everything(tmp_path / "set/texts", transform=lambda r, _: {"n": len(r["text"])})
    assert lengths["n"].tolist() == list(range(10))
    with pytest.raises(jr.Refused, match="holds the splits rows, texts"):
        everything(tmp_path / "set")


class ByBatch:
    def __init__(self, broken=None):
        self.broken, self.calls = broken, 0

    def __len__(self):
        return 10

    def __getitem__(self, number):
        if number == self.broken:
            raise OSError("unreadable")
        return {"x": IMAGES[number]}

    def __getitems__(self, numbers):
        self.calls += 1
        return [self[number] for number in numbers]


def test_a_source_is_read_by_batch_and_a_record_that_fails_names_itself():
    source = ByBatch()
    assert (everything(source)["x"].tolist(), source.calls) == (IMAGES.tolist(), 2)
    with pytest.raises(OSError, match="record 7 was being read"):
        everything(ByBatch(broken=7))


@pytest.mark.process
def test_reader_processes_give_the_same_batches_and_the_same_errors():
    def noisy(record, generator):
        print("what a transform prints does no harm")
        return {"x": record["x"] + generator.normal(), "pid": os.getpid()}

    expected = everything(ByBatch(), transform=noisy)
    found = everything(ByBatch(), transform=noisy, readers=2, reader_processes=True)
    assert (found["x"] == expected["x"]).all()
    assert len({*found["pid"], os.getpid()}) == 3
    assert not any(map(psutil.pid_exists, found["pid"].tolist()))
    with pytest.raises(OSError, match="record 7 was being read"):
        everything(ByBatch(broken=7), reader_processes=True)
    with pytest.raises(Error, match="reader process ended with code 9"):
        everything({"x": IMAGES}, transform=lambda *_: os._exit(9), reader_processes=True)


@pytest.mark.process
@pytest.mark.full
def test_readers_outlast_sigterm_and_not_sigkill(processes, tmp_path, run_dir):
    task = {"name": f"{ROOT}/tests/support/task.py:make_task"}
    config = write_config(tmp_path, {**mlp_config(tmp_path), "task": task, "optimizer": {}})
    readers = ("data.readers=2", "data.reader_processes=true")
    faults = [["step", 3, "SIGSTOP"], ["step", 16, "SIGSTOP"]]
    process = processes.train(config, *readers, faults=faults)
    main = psutil.Process(process.popen.pid)
    process.until(lambda: main.status() == psutil.STATUS_STOPPED)
    children = main.children()
    assert len(children) == 2
    for child in children:
        child.send_signal(signal.SIGTERM)
    process.send(signal.SIGCONT).until(lambda: "epoch 1 done" in process.err)
    process.until(lambda: main.status() == psutil.STATUS_STOPPED)
    assert all(child.status() != psutil.STATUS_ZOMBIE for child in children)
    process.send(signal.SIGKILL).ends(-signal.SIGKILL)
    assert not psutil.wait_procs(children, timeout=60)[1]
    processes.train(config).ends(0)
    processes.train(config, f"run_dir={tmp_path}/baseline").ends(0)
    assert_same_run(run_dir, tmp_path / "baseline")


@pytest.mark.process
def test_an_iterator_that_is_left_open_lets_the_program_end_quietly(processes):
    program = "import jaxresume as jr; it = iter(jr.Stream({'x': [1, 2]}, batch_size=1)); next(it)"
    assert processes.python("-c", program).ends(0).err == ""
