"""examples/slurm.sbatch, with stand-ins for Slurm's commands."""

import os
import re
import signal
import subprocess
from subprocess import PIPE

import pytest

from jaxresume.config.load import load
from tests.support.configs import mlp_config, write_config
from tests.support.runs import ROOT
from tests.tpu.cloud import write_program

pytestmark = pytest.mark.process

SCRIPT = ROOT / "examples/slurm.sbatch"


def submit(folder, training, *arguments, state="RUNNING", **variables):
    write_program(folder / "srun", 'while [[ $1 == -* ]]; do shift; done; exec "$@"')
    write_program(folder / "jaxresume", training)
    write_program(folder / "scontrol", 'echo scontrol "$@"')
    write_program(folder / "squeue", f"echo {state}")
    env = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", **variables}
    command = ["bash", SCRIPT, *arguments]
    return subprocess.run(command, env=env, stdout=PIPE, text=True, start_new_session=True)


@pytest.mark.parametrize(
    ("code", "restarts", "requeued"),
    [
        *((code, None, False) for code in (0, 1, 2, 3, 128 + signal.SIGSEGV, 253)),
        (75, None, True),
        (128 + signal.SIGABRT, 49, True),
        (75, 50, False),
    ],
)
def test_it_requeues_only_when_a_rerun_is_called_for(tmp_path, code, restarts, requeued):
    config = tmp_path / "my config.yaml"
    config.write_text("checkpoint: {every: 2m}")
    arguments = [str(config), "eval.prompt=it's $5"]
    count = {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {}
    job = submit(tmp_path, f'printf "%s\\n" "$@"; exit {code}', *arguments, **count)
    assert job.returncode == code
    arguments.insert(1, "--restarts=3")
    assert job.stdout.splitlines() == ["train", *arguments, *["scontrol requeue 7"] * requeued]


def test_a_config_with_no_timed_save_gets_one_that_an_override_replaces(tmp_path):
    config = write_config(tmp_path, {**mlp_config(tmp_path), "checkpoint": {"every_steps": 5}})
    for overrides, every in (([], "auto"), (["checkpoint.every=1m"], 60)):
        _, *arguments = submit(tmp_path, 'printf "%s\\n" "$@"', config, *overrides).stdout.split()
        assert load(arguments[0], arguments[2:]).checkpoint.every == every


@pytest.mark.parametrize(("state", "requeued"), [("RUNNING", True), ("COMPLETING", False)])
def test_the_shell_outlasts_the_save_and_revives_no_cancelled_job(tmp_path, state, requeued):
    training = "trap 'sleep 0.2; echo saved; exit 75' TERM; kill -TERM 0; sleep 9"
    job = submit(tmp_path, training, "config.yaml", state=state)
    assert job.returncode == 75
    assert job.stdout.splitlines() == ["saved", *["scontrol requeue 7"] * requeued]


def test_training_is_signalled_before_the_time_limit():
    # Slurm reads directives only as far as the first command.
    head = re.match(r"(?:#.*\n|\n)*", SCRIPT.read_text())[0]
    directives = set(re.findall(r"^#SBATCH (\S+)$", head, re.MULTILINE))
    assert {"--signal=TERM@300", "--requeue", "--open-mode=append"} <= directives
