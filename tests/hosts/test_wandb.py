"""The W&B example with the real client: offline, and in a namespace with only loopback."""

import struct

import pytest

from tests.support.runs import ROOT, history

pytestmark = pytest.mark.process


def records(path):
    """A .wandb file is a LevelDB log of protobufs: blocks of 32 KiB, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.parametrize(
    ("fault", "code"),
    [("SIGTERM", 75), pytest.param("raise a bug", 1, marks=pytest.mark.full)],
)
def test_only_a_failure_is_recorded_as_one(
    train, loopback_only, run_dir, tmp_path, monkeypatch, fault, code
):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    options = (f"log.tracker={ROOT}/examples/wandb_tracker.py:track", "train.steps=5")
    first = train(*options, faults=[["step", 3, fault]], prefix=loopback_only).ends(code)
    train(*options, prefix=loopback_only).ends(0)
    # W&B's own hook for uncaught exceptions prints a failure a second time.
    assert first.err.count("Traceback") == first.err.count("RuntimeError: a bug") == 2 * (code == 1)

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    launches = [list(records(file)) for file in files]

    def of_kind(kind):
        return [[getattr(r, kind) for r in launch if r.HasField(kind)] for launch in launches]

    assert [len(marks) for marks in of_kind("preempting")] == [code == 75, 0]
    assert [exits[-1].exit_code for exits in of_kind("exit")] == [code, 0]
    logged = {
        row.step.num: float(item.value_json)
        for rows in of_kind("history")
        for row in rows
        for item in row.item
        if "train/loss" in (item.key, *item.nested_key)
    }
    assert logged == {row["step"]: row["loss"] for row in history(run_dir)}
