"""Whole runs in a bucket, through the real Orbax, held against a run on a disk."""

import json
import signal

import pytest

import jaxresume as jr
from jaxresume.storage import growing
from tests.support.bucket import also_on_s3_in_full, inside
from tests.support.configs import mlp_config
from tests.support.loops import loop, make_state, make_stream
from tests.support.runs import assert_same_run, bits, history, steps

pytestmark = also_on_s3_in_full

# The command, without the pause between two writes of one journal.
QUICK = """
from jaxresume.cli.main import main
from jaxresume.storage import growing
growing.GAP_SECONDS = 0
main()
"""


def run_in(bucket, monkeypatch):
    monkeypatch.setattr(growing, "GAP_SECONDS", 0)
    return f"{bucket.url}/run"


def assert_ends_on_the_baseline(bucket, tmp_path):
    loop(tmp_path / "baseline")
    assert_same_run(bucket.download("run", tmp_path / "result"), tmp_path / "baseline")
    assert history(f"{bucket.url}/run") == history(tmp_path / "baseline")


@pytest.mark.process
def test_sigkill_in_a_save_and_in_a_prune_ends_on_the_baseline(bucket, processes, tmp_path):
    config = {**mlp_config(tmp_path), "checkpoint": {"keep_last": 1}}
    (tmp_path / "local.yaml").write_text(json.dumps(config))
    processes.train(tmp_path / "local.yaml").ends(0)
    bucket.upload(tmp_path, "in")
    bucket.put("a.yaml", json.dumps(config).replace(str(tmp_path), f"{bucket.url}/in").encode())
    run = f"{bucket.url}/run"

    def train():
        arguments = ("train", f"{bucket.url}/a.yaml", f"run_dir={run}")
        return processes.python("-c", QUICK, *arguments, **bucket.options)

    def kill_at(request):
        bucket.fault(request, "hold")
        process = train().until(bucket.struck).send(signal.SIGKILL).ends(-signal.SIGKILL)
        bucket.heal()
        bucket.age("run/lease.json")
        return process.err

    kill_at("^write run/checkpoints/14/state/.*/d/")
    assert "resuming from step 7" in kill_at("^delete run/checkpoints/7/state/")
    err = train().ends(0).err
    assert "resuming from step 14" in err
    assert "is damaged" not in err
    result = bucket.download("run", tmp_path / "result")
    assert_same_run(result, tmp_path / "run")
    assert [path.name for path in (result / "checkpoints").iterdir()] == ["21"]
    assert sorted(path.name for path in result.iterdir()) == ["attempts", "checkpoints", "run.json"]
    out = processes.jaxresume("history", run, "--json", **bucket.options).ends(0).out
    assert [json.loads(line) for line in out.splitlines()] == history(tmp_path / "run")


@pytest.mark.parametrize("how", ["a flipped bit", "no manifest", "two attempts"])
@inside
def test_a_damaged_step_is_set_aside(bucket, tmp_path, monkeypatch, said, how):
    run, step = run_in(bucket, monkeypatch), "run/checkpoints/6/"
    loop(run, stop_at=6)
    if how == "a flipped bit":
        name, content = max(bucket.objects(step).items(), key=lambda x: ("/d/" in x[0], len(x[1])))
        middle = len(content) // 2
        bucket.put(
            step + name, content[:middle] + bytes([content[middle] ^ 4]) + content[middle + 1 :]
        )
    elif how == "no manifest":
        bucket.delete(f"{step}manifest.json")
    else:  # A writer that was replaced wakes up, and writes its own arrays for this step.
        loop(f"{bucket.url}/other", make_stream(seed=1), stop_at=6, every_epochs=None)
        for name, content in bucket.objects("other/checkpoints/6/state/").items():
            bucket.put(f"{step}state/{name}", content)
    damaged = bucket.objects(step)
    assert len(loop(run).seen) == 6
    assert any("Checkpoint 6 is damaged" in message for message in said)
    assert bucket.objects("run/damaged/") == {f"6/{name}": x for name, x in damaged.items()}
    assert_ends_on_the_baseline(bucket, tmp_path)


@inside
def test_a_run_is_copied_in_and_out_in_the_middle_of_a_save(bucket, tmp_path, monkeypatch):
    run = run_in(bucket, monkeypatch)
    loop(tmp_path / "first", stop_at=2)
    (tmp_path / "first/checkpoints/3.saving").mkdir()
    bucket.upload(tmp_path / "first", "run")
    bucket.fault(r"^delete run/(checkpoints/9|lease)", 403)
    with pytest.raises(jr.SaveFailed, match="HTTP 403"):
        loop(run)
    out = bucket.download("run", tmp_path / "out")
    assert (steps(out), (out / "lease.json").exists()) == ([3, 6, 9], True)
    assert bucket.objects("run/checkpoints/2") == bucket.objects("run/checkpoints/3.") == {}
    assert len(loop(out).seen) == 3
    loop(tmp_path / "baseline")
    assert_same_run(out, tmp_path / "baseline")
    assert not (out / "damaged").exists()


@inside
def test_a_run_rides_out_passing_errors_and_seeds_another(bucket, tmp_path, monkeypatch):
    run = run_in(bucket, monkeypatch)
    requests = ["write .*/d/", "write .*_METADATA", "write .*jsonl", "list run/checkpoints/$"]
    requests += ["write .*manifest.json", "write .*unfinished", "delete .*/3/state"]
    for request, fault in zip(requests, [503, 429, "lose", 500, "lose", 429, "lose"], strict=True):
        bucket.fault(f"^{request}", fault, times=1)
    ended = loop(run)
    assert len(bucket.struck()) == len(requests)
    assert_ends_on_the_baseline(bucket, tmp_path)
    with jr.Run(tmp_path / "next", make_state, make_stream(), init_from=run) as seeded:
        assert bits(seeded.state) == bits(ended.state)


@inside
def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_damaged(bucket, monkeypatch):
    run = run_in(bucket, monkeypatch)
    loop(run, stop_at=4)
    before = bucket.objects()
    for request in ("^read .*/4/state/.*d/", "^list run/checkpoints/", "^read .*/4/manifest.json"):
        bucket.fault(request, 403)
        with pytest.raises(jr.errors.ReadFailed):
            loop(run)
        bucket.heal()
        assert bucket.objects() == before
