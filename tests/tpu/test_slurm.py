"""examples/slurm.sbatch, with stand-ins for Slurm's commands."""

import os
import re
import signal
import subprocess

import pytest

from tests.support.runs import ROOT
from tests.tpu.cloud import write_program

pytestmark = pytest.mark.process

SCRIPT = ROOT / "examples/slurm.sbatch"


@pytest.mark.parametrize(
    ("code", "restarts", "requeued"),
    [
        *((code, None, False) for code in (0, 1, 2, 3)),
        (75, None, True),
        (128 + signal.SIGABRT, 49, True),
        (75, 50, False),
    ],
)
def test_it_requeues_only_when_a_rerun_is_called_for(tmp_path, code, restarts, requeued):
    write_program(tmp_path / "srun", 'while [[ $1 == -* ]]; do shift; done; exec "$@"')
    write_program(tmp_path / "jaxresume", f'printf "%s\\n" "$@"; exit {code}')
    write_program(tmp_path / "scontrol", 'echo scontrol "$@"')
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    env.update({"SLURM_RESTART_COUNT": str(restarts)} if restarts else {})
    arguments = ["my config.yaml", "eval.prompt=it's $5"]
    job = subprocess.run(["bash", SCRIPT, *arguments], env=env, capture_output=True, text=True)
    assert job.returncode == code
    assert job.stdout.splitlines() == ["train", *arguments, *["scontrol requeue 7"] * requeued]


def test_training_is_signalled_before_the_time_limit():
    # Slurm reads directives only as far as the first command.
    head = re.match(r"(?:#.*\n|\n)*", SCRIPT.read_text())[0]
    directives = set(re.findall(r"^#SBATCH (\S+)$", head, re.MULTILINE))
    assert {"--signal=TERM@300", "--requeue", "--open-mode=append"} <= directives
