import signal

import psutil
import pytest

from jaxresume import messages
from jaxresume.run.saving.interval import Life, SaveCost, best_interval
from tests.support.configs import mlp_config, write_config
from tests.support.runs import ending, history, steps

PAGE = "docs/reference/preemption.md"
NOT_RUN = {
    "sbatch": "It needs Slurm. tests/tpu/test_slurm.py runs the script against stand-ins.",
    "sky jobs": "It needs a cloud. tests/schedulers/ parses the recipe and runs its command.",
    "kubectl": "It needs a cluster. tests/schedulers/ parses the recipe and runs its command.",
}

pytestmark = [pytest.mark.process, pytest.mark.full]


@pytest.fixture
def endless(reader):
    return mlp_config(reader.folder) | {"train": {"epochs": 1_000_000}}


def test_a_notice_saves_and_stops_the_run(reader, endless, run_dir):
    # tests/run/test_notices.py has the clouds' notices, with mock servers.
    reader.configure("every: auto", endless, replace={"notice: gce": "notice: 'file:notice'"})
    training = reader.start("jaxresume train config.yaml").until(lambda: steps(run_dir))
    (reader.folder / "notice").touch()
    training.ends(75)
    assert ending(run_dir, 1)["step"] == steps(run_dir)[-1] == len(history(run_dir))
    status = reader.start("jaxresume status run").ends(0).out
    assert "preempted: notice" in status
    assert " (auto): " in status


def test_the_intervals_that_are_shown_follow_from_their_figures(reader):
    attempts = [Life(3560, lost_work=True), Life(3560, lost_work=True), Life(3560)]
    chosen = best_interval(SaveCost(lost=0.5, duration=5), attempts)
    assert f"{messages.duration(chosen.seconds)} (auto): {chosen.why}\n" in reader.text("(auto)")
    assert round(best_interval(SaveCost(lost=1, duration=5), attempts).seconds) == 85


def test_a_killed_run_is_restarted(reader, endless, run_dir):
    write_config(reader.folder, endless)
    (command,) = reader.commands("--restarts 3")
    parent = reader.start(command).until(lambda: steps(run_dir))
    (child,) = psutil.Process(parent.popen.pid).children()
    child.kill()
    parent.until(lambda: "resuming from" in parent.err).send(signal.SIGTERM).ends(75)
    reader.shows("--restarts 3", parent.err)


def test_the_compilation_cache_is_kept_in_the_run(reader, bucket):
    write_config(reader.folder, mlp_config(reader.folder) | {"train": {"steps": 2}})
    reader.run("JAX_COMPILATION_CACHE_DIR", bucket=bucket)
    assert bucket.objects("runs/a/compilation-cache/")
    assert bucket.objects("runs/a/checkpoints/2/")
