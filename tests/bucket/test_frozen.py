"""A frozen copy in a bucket, where it is written in place under a marker."""

import shutil
import signal

import pytest

import jaxresume as jr
from jaxresume.storage import growing
from jaxresume.tools.fork import fork
from jaxresume.tools.verify import verify
from tests.support import hosts
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.frozen_loop import copies, expected, loop
from tests.support.runs import bits

pytestmark = [also_on_s3_in_full, pytest.mark.process, pytest.mark.full]

SCRIPT = "tests.support.frozen_loop"


def test_sigkill_while_it_is_written_and_before_its_marker_goes(bucket, processes, tmp_path):
    arguments = (f"{bucket.url}/run", "{}", "[]")
    for request in (r"^write run/frozen/\w+/state/.*/d/", r"^delete run/frozen/\w+\.unfinished"):
        bucket.fault(request, "hold", after=request.startswith("^delete"))
        process = processes.python("-m", SCRIPT, "", 1, 0, *arguments, **bucket.options)
        process.until(bucket.struck).send(signal.SIGKILL).ends(-signal.SIGKILL)
        bucket.heal()
        bucket.age("run/lease.json")
        assert bucket.objects("run/checkpoints/") == {}
    options = dict(bucket.options)
    hosts.start_script(processes, options.pop("prefix"), 2, SCRIPT, *arguments, **options).ends(0)
    run = bucket.download("run", tmp_path / "run")
    assert [len(path.name) for path in copies(run)] == [16]
    assert verify(run).ok
    assert bits(jr.restore(run)) == bits(expected())


@inside
def test_it_is_forked_in_and_out_repaired_and_pruned(bucket, tmp_path, monkeypatch, said):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    run = f"{bucket.url}/run"
    loop(tmp_path / "first", stop_at=2)
    fork(tmp_path / "first", run, 2)
    shutil.rmtree(tmp_path / "first")
    loop(run, seed=1, stop_at=3)
    bucket.delete(
        f"run/frozen/{max(bucket.objects('run/frozen/').items(), key=lambda x: len(x[1]))[0]}"
    )
    before = bucket.objects()
    with pytest.raises(jr.Refused, match="Nothing was changed"):
        loop(run, seed=1)
    assert bucket.objects() == before
    loop(run, stop_at=4)
    assert any("is repaired" in message for message in said)
    fork(run, tmp_path / "out", 4)
    loop(run, frozen=[])
    assert {name.split("/")[0] for name in bucket.objects("run/frozen/")} == {"damaged"}
    assert bits(loop(tmp_path / "out", seed=1).state) == bits(jr.restore(run)) == bits(expected())


@inside
def test_a_copy_that_cannot_be_read_is_not_taken_for_damaged(bucket, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    run = f"{bucket.url}/run"
    loop(run, stop_at=2)
    before = bucket.objects()
    for request in (
        "^read run/frozen/.*/d/",
        "^list run/frozen/",
        "^read run/frozen/.*/manifest.json",
    ):
        bucket.fault(request, 403)
        with pytest.raises(jr.ReadFailed):
            loop(run)
        bucket.heal()
        assert bucket.objects() == before


@inside
def test_a_later_save_neither_reads_nor_writes_its_arrays(bucket, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)

    def forbid(run):
        if run.step == 3:
            bucket.fault(r"^(write|delete) run/frozen/|^read run/frozen/.*/d/", 403)

    loop(f"{bucket.url}/run", each=forbid)
    assert bucket.struck() == []
