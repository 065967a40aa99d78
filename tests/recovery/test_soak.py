"""SIGKILL one run again and again, at random moments, while it saves after every step."""

import collections
import multiprocessing
import os
import random
import signal
import time

import pytest

from tests.support.configs import mlp_config
from tests.support.runs import assert_same_run, lines, steps

pytestmark = pytest.mark.process


def train(config, overrides):
    import jaxresume as jr

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    jr.train(config, overrides)


def where_it_fell(run, attempts_before):
    names = os.listdir(run / "checkpoints") if (run / "checkpoints").is_dir() else []
    if len(list(run.glob("attempts/*"))) == attempts_before:
        return "start-up"
    if any(".saving" in name for name in names):
        return "save"
    return "prune" if len(names) > 1 else "elsewhere"


@pytest.mark.parametrize("kills", [10, pytest.param(200, marks=pytest.mark.full)])
def test_soak(tmp_path, run_dir, monkeypatch, kills):
    # Each attempt is forked from a server that has done the imports, which are most of a launch.
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxresume.trainer"])
    config, rng = mlp_config(tmp_path), random.Random(0)
    length = ["train.epochs=null", f"train.steps={kills * 12}"]
    saving = [*length, "checkpoint={every_steps: 1, keep_last: 1}"]

    def launch(overrides):
        process = context.Process(target=train, args=(config, overrides), daemon=True)
        process.start()
        return process

    def finish(*overrides):
        process = launch([*length, "checkpoint.every_epochs=null", *overrides])
        process.join()
        assert process.exitcode == 0

    finish(f"run_dir={tmp_path}/baseline")
    places = collections.Counter()
    for _ in range(kills):
        attempts, saved = len(list(run_dir.glob("attempts/*"))), steps(run_dir)
        process, aim = launch(saving), rng.random()
        # One in ten falls in start-up, two in ten right after a commit, the rest in the loop.
        while aim > 0.1 and steps(run_dir)[-1:] == saved[-1:] and process.is_alive():
            time.sleep(0.0005)
        time.sleep(rng.uniform(0, 0.01 if 0.1 < aim < 0.3 else 0.3))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        places[where_it_fell(run_dir, attempts)] += 1
    finish()

    assert_same_run(run_dir, tmp_path / "baseline")
    verdicts = collections.Counter(line.get("replay") for line in lines(run_dir, "history"))
    assert set(verdicts) == {None, "identical"}
    assert not (run_dir / "damaged").exists()
    assert places["save"] + places["prune"] >= kills // 4
    print(f"\n{kills} kills: {dict(places)}; {verdicts['identical']} steps run again, identical")
