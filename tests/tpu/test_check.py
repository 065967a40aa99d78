"""The launcher checks a launch before it asks for a TPU."""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.configs import mlp_config, write_config
from tests.support.runs import ROOT
from tests.tpu.cloud import RUN, write_program

pytestmark = pytest.mark.process


def checks(cloud):
    return (cloud.root / "checks").read_text().splitlines()


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_after_a_refusal_nothing_is_requested(cloud, flags):
    (cloud.root / "verdict").write_text("2")
    launcher = cloud.launch(*flags).ends(2)
    assert "--no-check skips" in launcher.err
    assert (cloud.calls("create"), launcher.out) == ([], "")


def test_each_type_is_checked_with_what_the_workers_get(cloud):
    given = ["seed=1", "--allow-change", "task.hidden"]
    cloud.launch(*given, "--type=v4-32", "--type=v3-32", "--runtime=old", "--dry-run").ends(0)
    common = f"train {cloud.work}/config.yaml run_dir={RUN} {' '.join(given)} --check --remote"
    machines = ["--target=v5litepod-8", "--target=v4-32", "--devices=32 --hosts=4"]
    assert checks(cloud) == [f"{common} {each}" for each in machines]


def test_it_can_be_skipped(cloud):
    (cloud.root / "verdict").write_text("2")
    assert " create " in cloud.launch("--no-check", "--dry-run").ends(0).out


def test_a_check_that_breaks_down_refuses_nothing(cloud):
    (cloud.root / "verdict").write_text("1")
    assert "going on without it" in cloud.launch("--dry-run").ends(0).err


def test_it_says_when_there_is_nothing_to_check_with(cloud):
    write_program(cloud.root / "bin/jaxresume", '[ "$2" = --help ] || exit 2')
    assert "has no train --check" in cloud.launch("--dry-run").ends(0).err
    (cloud.root / "bin/jaxresume").unlink()
    if shutil.which("jaxresume", path="/usr/bin:/bin"):
        pytest.skip("jaxresume is installed for the whole system")
    launcher = cloud.launch("--dry-run", env={"PATH": f"{cloud.root}/bin:/usr/bin:/bin"})
    assert "jaxresume is not installed here" in launcher.ends(0).err


@pytest.mark.full
def test_a_refusal_does_not_keep_the_launcher_from_its_tpu(cloud):
    cloud.attempts_do("hold")
    first = cloud.launch().until(cloud.started)
    first.close()
    (cloud.root / "verdict").write_text("2")
    second = cloud.launch()
    second.until(lambda: "is running" in second.err)
    assert "any new attempt on it would be refused" in second.err
    cloud.let_go()
    second.ends(0)
    assert cloud.is_empty()


@pytest.fixture
def dry_run(cloud, bucket):
    """With the real check, in the bucket's network namespace."""
    command = f'exec {shlex.quote(sys.executable)} -P -m jaxresume "$@"'
    write_program(cloud.root / "bin/jaxresume", command)
    config = mlp_config(cloud.work)
    config["data"].update(train="train.npz", eval="eval.npz")
    write_config(cloud.work, config)

    def launch(*arguments, env=None):
        options = {**bucket.options, "env": {**bucket.options["env"], **(env or {})}}
        return cloud.launch(*arguments, "--dry-run", hosts=2, run=f"{bucket.url}/run", **options)

    return launch


def test_a_misspelt_key_is_refused(dry_run):
    assert "unknown key optimzer. Did you mean optimizer?" in dry_run("optimzer.lr=3").ends(2).err


@pytest.mark.full
def test_the_real_check_is_for_the_slice_and_the_files_that_are_sent(dry_run, cloud, bucket):
    assert "16 x tpu on 4 hosts" in dry_run().ends(0).err
    assert "does not divide among 16 devices" in dry_run("data.batch_size=8").ends(2).err
    subprocess.run(["git", "init", "-q"], cwd=cloud.work, check=True)
    (cloud.work / ".gitignore").write_text("train.npz\n")
    assert "No such file or folder: train.npz" in dry_run().ends(2).err
    dry_run("--include=train.npz").ends(0)
    assert bucket.objects() == {}


@pytest.mark.full
def test_what_only_the_workers_have_is_not_held_against_a_launch(dry_run, cloud):
    assert "it is a remote file" in dry_run("data.train=/mnt/disk/a.npz").ends(0).err
    task = (ROOT / "tests/support/task.py").read_text()
    (cloud.work / "mine.py").write_text(f"import only_on_the_workers\n{task}")
    assert "only_on_the_workers" in dry_run("task={name: 'mine.py:make_task'}").ends(0).err

    lost = {"STORAGE_EMULATOR_HOST": None, "GOOGLE_APPLICATION_CREDENTIALS": "/no/such/file"}
    assert "no usable Google Cloud credentials" in dry_run(env=lost).ends(0).err
    assert "optimizer.lr" in dry_run("optimizer.lr=3", env=lost).ends(2).err
