"""Deaths inside a save or a prune, writes that fail, hangs, and a second writer."""

import os
import shutil
import signal
import subprocess

import pytest

from jaxresume.checkpoint.reading import read
from jaxresume.storage.files import resolve
from tests.support.runs import assert_same_run, ending, flip_a_bit, largest_file, on_disk, steps

pytestmark = pytest.mark.process


def test_sigkill_in_each_phase_of_a_save_and_a_prune_with_keep_last_1(job, train, run_dir):
    phases = [
        (["os.mkdir", r"/7\.saving.*/state$"], [5]),
        (["open", r"/7\.saving.*/_CHECKPOINT_METADATA$"], [5]),
        (["open", r"/7\.saving/manifest\.json"], [5]),
        (["os.rename", r"/7\.saving$"], [5]),
        (["os.rename", r"/checkpoints/5$"], [5, 7]),
        (["os.rmdir", "^d$"], [10]),
    ]
    for point, surviving in phases:
        if point[0] == "os.rmdir":
            shutil.rmtree(run_dir / "checkpoints/5")
        train("checkpoint.keep_last=1", faults=[[*point, "SIGKILL"]]).ends(-signal.SIGKILL)
        assert steps(run_dir) == surviving, point
        for step in surviving:
            read.check(resolve(run_dir / f"checkpoints/{step}"))
    assert (run_dir / "checkpoints/7.deleting").exists()
    train("checkpoint.keep_last=1").ends(0)
    assert os.listdir(run_dir / "checkpoints") == ["21"]
    assert_same_run(run_dir, job.baseline)


def test_a_file_size_limit_fails_with_its_cause_and_the_older_checkpoint_resumes(
    job, train, run_dir
):
    train(faults=[["step", 3, "SIGTERM"]]).ends(75)
    limited = train(prefix=["prlimit", "--fsize=9000"], env={"JAX_ENABLE_COMPILATION_CACHE": "0"})
    err = limited.ends(1).err
    assert "File too large" in err
    assert "Traceback" not in err
    assert os.listdir(run_dir / "checkpoints") == ["3"]
    train().ends(0)
    assert_same_run(run_dir, job.baseline)


def in_own_mounts(script):
    """A prefix that runs `script` and then the command, where only they see the mounts."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    probe = [*prefix, "mount -t tmpfs none /mnt"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no mount namespace can be made here")
    return [*prefix, script, "sh"]


def test_a_full_disk_fails_with_its_cause_and_loses_no_checkpoint(job, train, run_dir, tmp_path):
    run_dir.mkdir()
    script = f"""
        mount -t tmpfs -o size=260k none '{run_dir}'
        "$@" || code=$?
        cp -r '{run_dir}' '{tmp_path}/rescued'
        exit $code
    """
    err = train("checkpoint.keep_last=9", prefix=in_own_mounts(script)).ends(1).err
    assert "No space left on device" in err
    assert "Traceback" not in err
    assert steps(tmp_path / "rescued")[0] == 5
    assert "damaged" not in train(f"run_dir={tmp_path}/rescued").ends(0).err
    assert_same_run(tmp_path / "rescued", job.baseline)


def test_a_read_only_directory_fails_at_the_start(train, run_dir):
    folder = run_dir / "checkpoints"
    folder.mkdir(parents=True)
    prefix = in_own_mounts(f"mount -t tmpfs -o ro none '{folder}'; exec \"$@\"")
    err = train(prefix=prefix).ends(1).err
    assert "Read-only file system" in err
    assert "step 1" not in err


def test_an_unreadable_checkpoint_is_not_damage_and_a_flipped_bit_is(job, train, run_dir):
    train(faults=[["step", 8, "SIGTERM"]]).ends(75)
    file = largest_file(run_dir / "checkpoints/8")
    before, mode = on_disk(run_dir), file.stat().st_mode
    file.chmod(0)
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    assert "Permission denied" in train(prefix=as_a_user).ends(1).err
    file.chmod(mode)
    assert on_disk(run_dir) == before
    flip_a_bit(file)
    assert "warning: Checkpoint 8 is damaged" in train().ends(0).err
    assert_same_run(run_dir, job.baseline)


def test_one_writer_and_the_lock_dies_with_it(job, train, processes, run_dir):
    live = train(faults=[["step", 9, 600]]).until(lambda: 7 in steps(run_dir))
    assert f"in use by process {live.popen.pid} on" in train().ends(2).err
    assert processes.jaxresume("history", run_dir, "--json").ends(0).out.count("\n") >= 7
    live.send(signal.SIGKILL).ends(-signal.SIGKILL)
    train().ends(0)
    assert_same_run(run_dir, job.baseline)


def test_the_watchdog_ends_a_hang_and_shows_the_stacks(train, run_dir):
    err = train("train.hang_timeout=2s", faults=[["step", 9, 600]]).ends(1).err
    assert "No progress for 2s" in err
    assert "faults.py" in err
    assert "jaxresume/trainer.py" in err
    assert ending(run_dir, 1)["outcome"] == "failed"


def test_slow_compilation_and_slow_saves_are_no_hang(train):
    faults = [["tracing", None, 4], ["compilation", None, 4], ["os.rename", r"/(5|21)\.saving$", 4]]
    assert "No progress" not in train("train.hang_timeout=2s", faults=faults).ends(0).err


STUCK = """
import sys, time, jax.numpy as jnp, numpy as np, jaxresume as jr

def transform(record, _):
    if record["x"] == 2:
        print("stuck", flush=True)
        time.sleep(600)
    return record

stream = jr.Stream({"x": np.arange(9)}, batch_size=1, shuffle=False, transform=transform)
steps, timeout = map(int, sys.argv[2:])
with jr.Run(sys.argv[1], jnp.zeros(1), stream, steps=steps, hang_timeout=timeout) as run:
    for batch in run:
        run.state += 1
"""


def test_a_source_that_hangs_holds_up_neither_the_end_nor_the_next_start(processes, run_dir):
    processes.python("-c", STUCK, run_dir, 2, 600).ends(0)
    assert "No progress" in processes.python("-c", STUCK, run_dir, 3, 1).ends(1).err
    waiting = processes.python("-c", STUCK, run_dir, 3, 600)
    waiting.until(lambda: "stuck" in waiting.out).send(signal.SIGTERM).ends(75)


def test_a_torn_entry_of_the_compilation_cache_is_repaired(train, tmp_path):
    cached = {"env": {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
    short = ("optimizer.decay_steps=9", "data.eval=null")
    train(*short, "train.steps=1", **cached).ends(0)
    largest = max(tmp_path.glob("cache/jaxresume/xla/*"), key=os.path.getsize)
    os.truncate(largest, 100)
    assert "Warning" not in train(*short, "train.steps=2", **cached).ends(0).err
    assert largest.stat().st_size > 100
