"""`status`, `runs`, `save`, `stop` and `report` on a run in a bucket."""

import contextlib
from pathlib import Path

import pytest

import jaxresume as jr
from jaxresume.run.directory import journal
from jaxresume.storage import files, growing
from jaxresume.storage.lock import Lock
from jaxresume.tools.report import report
from jaxresume.tools.requests import save, stop
from jaxresume.tools.runs import runs
from jaxresume.tools.status import status
from tests.support.bucket import also_on_s3_in_full, inside, until
from tests.support.loops import loop
from tests.support.runs import saves
from tests.tools.live import beside_a_run

pytestmark = also_on_s3_in_full


@inside
def test_a_live_run_is_watched_and_asked(bucket, tmp_path, monkeypatch, said):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    monkeypatch.setattr("jaxresume.storage.bucket.Bucket.poll_seconds", 0.2)
    run = f"{bucket.url}/run"

    def ask():
        bucket.fault("^list run/attempts/1/requests/", 403, times=2)
        until(lambda: len(bucket.struck()) == 2)
        return save(run), status(run), report(run, f"{bucket.url}/page.html"), stop(run)

    (saved, live, _, stopped), exit = beside_a_run(run, ask)
    assert sum("cannot be read for now" in message for message in said) == 1
    assert (live.state, live.outcome, live.checkpoint_step) == ("alive", "alive", saved.step)
    assert b"<polyline" in bucket.objects()["page.html"]
    assert saves(bucket.download("run", tmp_path / "copy")) == [saved.step, stopped.step]
    assert (exit.code, status(run).state, status(run).step) == (3, "stopped", stopped.step)
    with pytest.raises(jr.Refused, match="is not alive"):
        save(run)

    bucket.delete("run/attempts/1/end.json")
    monkeypatch.setattr("jaxresume.storage.lock.describe_process", lambda: "the next launch")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(Lock(files.resolve(run)).release)
        assert (status(run).state, status(run).outcome) == ("alive", "killed")


@inside
def test_a_journal_of_many_files_is_read_in_order(bucket):
    steps = list(range(0, 20_000, 1000))
    for step in steps:
        bucket.put(f"journal/{step}.jsonl", b'{"format": 1}\n{"step": %d}\n' % step)
    read = journal.read(files.resolve(f"{bucket.url}/journal"), 1000)
    assert [line["step"] for line in read] == steps[1:]


@inside
def test_the_runs_under_a_prefix_are_listed_and_drawn(bucket, tmp_path):
    for name, lr in (("a/run", 0.1), ("b", 0.2)):
        loop(tmp_path / name, settings={"lr": lr}, evaluate=lambda _: {"loss": 0.5})
        for file in filter(Path.is_file, (tmp_path / name).rglob("*.json*")):
            url = f"{bucket.url}/study/{file.relative_to(tmp_path)}"
            files.write(files.resolve(url), file.read_bytes())
    files.write(files.resolve(f"{bucket.url}/study/notes.txt"), b"")
    rows = runs(f"{bucket.url}/study")
    assert [(x.name, x.state, x.best.step, x.settings, x.problems) for x in rows] == [
        ("run", "finished", 3, {"lr": 0.1}, []),
        ("b", "finished", 3, {"lr": 0.2}, []),
    ]
    bucket.fault("study/b/attempts/1/history", 403, times=100)
    written = report([bucket.url, tmp_path / "b"], f"{bucket.url}/page.html")
    assert [row.state for row in written.runs] == ["finished", "unreadable", "finished"]
