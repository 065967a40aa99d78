"""`jaxresume train --check`, as a process."""

import json
import shutil
import signal

import numpy as np
import pytest

from jaxresume.errors import Refused
from jaxresume.tools.plan import targets
from tests.support.bucket import also_on_s3_in_full, bucket, emulator  # noqa: F401
from tests.support.configs import mlp_config, write_config
from tests.support.pipelines import task_config
from tests.support.runs import ROOT, on_disk, steps

pytestmark = pytest.mark.process


def report(process):
    return json.loads(process.ends(0).out)


def test_a_new_run_for_a_slice(train, run_dir):
    out = train("--check", "--target=v5e-16", "mesh.fsdp=4", "train.notice=gce").ends(0).out
    assert "starts a new run, and makes steps 1-21" in out
    assert "16 x tpu on 4 hosts: data 4, fsdp 4" in out
    assert not run_dir.exists()
    assert "does not divide among 32 devices" in train("--check", "--devices=32").ends(2).err


@pytest.mark.full
def test_the_changes_leave_out_what_the_trainer_works_out(train, job, run_dir):
    shutil.copytree(job.baseline, run_dir)
    cooled = ["optimizer.schedule=wsd", "optimizer.cooldown_steps=7", "train.epochs=4"]
    process = train(
        "--check", "--json", *cooled, "--allow-change=optimizer", "--allow-change=train"
    )
    changed = {change.split(":")[0] for change in report(process)["changes"]}
    assert changed == {override.split("=")[0] for override in cooled}
    assert "over the updates 22 to 28" in process.err
    assert "jumps" not in process.err


def test_a_finished_run_and_its_extension(train, job, run_dir):
    before = on_disk(shutil.copytree(job.baseline, run_dir))
    assert "the run has finished, at step 21" in train("--check").ends(0).out
    longer = train("--check", "--json", "train.epochs=4", "--allow-change=train.epochs")
    found = report(longer)
    assert "The learning rate jumps from" in longer.err
    assert (found["action"], found["step"], found["last_step"]) == ("resume", 21, 28)
    assert found["changes"] == ["train.epochs: 3 -> 4"]
    assert on_disk(run_dir) == before


def test_a_ramp_gets_the_launchs_warning(train):
    err = train("--check", "data.batch_ramp={1: 8, 900: 16}").ends(0).err
    assert "before the batch size of 16 begins at step 900" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--check --restarts=2", "--restarts cannot be used with --check"),
        ("--check --num-processes=2 --process-id=0", "--num-processes and --process-id cannot"),
        ("--devices=2 --json", "--devices and --json cannot be used without --check"),
        ("--json", "use `jaxresume status RUN --json`"),
        ("--check --target=v5e-8 --devices=8", "Leave out --devices"),
        ("--check --hosts=2", "--hosts needs --devices"),
        ("--check --devices=8 --hosts=3", "do not divide among 3 hosts"),
        ("--check --devices=100000", "at most 8192"),
        ("--check --target=v9-8", "Unknown target"),
    ],
)
def test_flags_that_do_not_go_together(train, run_dir, flags, message):
    assert message in train(*flags.split()).ends(2).err
    assert not run_dir.exists()


def test_the_devices_and_hosts_of_a_target():
    names = ["v5e-8", "v5litepod-16", "v4-8", "v5p-384", "h100-4", "h100-16"]
    assert [targets.layout(name)[1:] for name in names] == [
        (8, 1),
        (16, 4),
        (4, 1),
        (192, 48),
        (4, 1),
        (16, 2),
    ]
    with pytest.raises(Refused, match="There is no v4-12"):
        targets.layout("v4-12")


def test_beside_a_live_run(train, run_dir):
    live = train(faults=[["step", 12, "SIGSTOP"]])
    live.until(lambda: steps(run_dir))
    assert str(live.popen.pid) in report(train("--check", "--json"))["in_use_by"]
    assert "No consent can allow" in train("--check", "seed=1").ends(2).err
    live.until(lambda: live.send(signal.SIGCONT).popen.poll() is not None).ends(0)


@pytest.mark.full
def test_a_pipeline_keeps_its_number_of_hosts(processes, tmp_path, run_dir):
    config = write_config(tmp_path, task_config(run_dir))
    many = ["--check", "--devices=2", "--hosts=2"]
    assert "each host has a pipeline" in processes.train(config, *many).ends(0).out
    processes.train(config, "train.steps=3").ends(0)
    assert "resumes from step 3" in processes.train(config, "--check").ends(0).out
    assert "hosts was 1 and is now 2" in processes.train(config, *many).ends(2).err


@pytest.mark.full
def test_a_large_model_takes_little_memory_and_leaves_no_file(processes, tmp_path):
    (np.arange(10**6, dtype="uint32") % 1000).tofile(tmp_path / "tokens.bin")
    data = "data={train: tokens.bin, format: uint32, sequence_length: 8192, batch_size: 32}"
    code = (
        "import atexit, resource, runpy\n"
        "atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))\n"
        "runpy.run_module('jaxresume', run_name='__main__')"
    )
    env = dict.fromkeys(["XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR", "TMPDIR"], str(tmp_path))
    env["PYTHONPATH"] = str(ROOT)
    for target, kernel in (("v5e-32", "auto"), ("h100-8", "cudnn")):
        command = ["train", ROOT / "configs/llama_8b.yaml", data, "--check", f"--target={target}"]
        command += [f"task.attention={kernel}", "train.deterministic=false"]
        out = processes.python("-c", code, *command, cwd=tmp_path, env=env).ends(0).out
        assert "8,030,261,248" in out
        assert int(out.split()[-1]) < 2**20  # in KiB
    assert [path.name for path in tmp_path.iterdir()] == ["tokens.bin"]


@pytest.mark.full
@also_on_s3_in_full
def test_a_run_and_its_data_in_a_bucket(processes, bucket, tmp_path):  # noqa: F811
    config = mlp_config(tmp_path)
    for name, column in np.load(tmp_path / "train.npz").items():
        np.save(tmp_path / f"{name}.npy", column)
    for name in ("x.npy", "y.npy", "eval.npz"):
        bucket.put(name, (tmp_path / name).read_bytes())
    columns = {name: f"{bucket.url}/{name}.npy" for name in "xy"}
    config["data"].update(train=columns, eval=f"{bucket.url}/eval.npz")
    file = write_config(tmp_path, {**config, "run_dir": f"{bucket.url}/run"})
    (own := tmp_path / "own").mkdir()
    env = {**bucket.options["env"], "XDG_CACHE_HOME": str(own), "TMPDIR": str(own)}

    def check(*arguments, code=0):
        seen = len(bucket.requests())
        process = processes.train(file, "--check", *arguments, **{**bucket.options, "env": env})
        process.ends(code)
        assert {line.split()[0] for line in bucket.requests()[seen:]} <= {
            "read",
            "list",
            "describe",
        }
        assert list(own.iterdir()) == []
        return process.out + process.err

    assert "starts a new run" in check()
    processes.train(file, faults=[["step", 9, "SIGTERM"]], **bucket.options).ends(75)
    assert "resumes from step" in check()
    assert "--allow-change data.batch_size" in check("data.batch_size=8", code=2)
