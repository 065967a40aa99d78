"""Runs on `wsd`: extended, shortened, forked and cooled down."""

import logging
import shutil

import numpy as np
import pytest

import jaxresume as jr
from jaxresume import job
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.tools.audit.audit import audit
from jaxresume.tools.fork import fork
from tests.support import spikes
from tests.support.configs import mlp_config, train_until
from tests.support.runs import bits, history, steps
from tests.test_trainer import poisoned

full = pytest.mark.full
WSD = ["optimizer.schedule=wsd", "optimizer.cooldown_steps=4"]


@pytest.fixture
def config(tmp_path, caplog):
    caplog.set_level(logging.INFO, "jaxresume")
    config = mlp_config(tmp_path)
    del config["data"]["eval"]
    return config | {
        "task": {"name": "mlp", "hidden": [4]},
        "train": {"steps": 12, "strict": True},
        "optimizer": {"learning_rate": 0.003},
        "checkpoint": {"every_steps": 2, "every_epochs": None, "keep_last": None},
    }


def rates(run):
    return [row["metrics"]["learning_rate"] for row in history(run)]


def lose_checkpoints_after(run, step):
    """As a kill does, this leaves rows in the history past the newest checkpoint."""
    for later in steps(run):
        if later > step:
            shutil.rmtree(RunDirectory(run).checkpoints.of(later))


@pytest.mark.parametrize(
    ("limit", "longer"),
    [
        (["train.steps=12"], "train.steps=16"),
        pytest.param(["train.steps=null", "train.epochs=2"], "train.epochs=3", marks=full),
        pytest.param(["optimizer.decay_steps=12"], "optimizer.decay_steps=14", marks=full),
    ],
)
def test_a_run_extended_before_its_cooldown_is_the_longer_run(
    config, run_dir, tmp_path, caplog, limit, longer
):
    baseline = jr.train(config, [*WSD, *limit, longer, f"run_dir={tmp_path}/baseline"])
    jr.train(config, [*WSD, *limit])
    with pytest.raises(jr.Refused, match=r"cooldown began after (8|10) updates.*jaxresume fork"):
        jr.train(config, [*WSD, *limit, longer])
    lose_checkpoints_after(run_dir, 6)
    extended = jr.train(config, [*WSD, *limit, longer])
    assert bits(extended.state) == bits(baseline.state)
    assert rates(run_dir) == rates(tmp_path / "baseline")
    latest = RunDirectory(run_dir).latest()
    assert (latest.changes, latest.config["optimizer"]["cooldown_from"]) == ([], None)
    assert "changes no past learning rate" in caplog.text
    # The lost steps are compared up to the first that the old cooldown had changed.
    alike = 11 if "epochs" in longer else 9
    assert f"steps 7-{alike} run again: identical" in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_decay_that_would_drop_the_rate_says_so_and_its_advice_holds(config, tmp_path, caplog):
    jr.train(config, ["train.steps=6"])
    for name in ("dropped", "cooled"):
        fork(tmp_path / "run", tmp_path / name, 6)
    obvious = [f"run_dir={tmp_path}/dropped", "optimizer.schedule=linear", "train.steps=10"]
    jump = "jumps from 0.003 to 0.0012 at step 7"
    with pytest.raises(jr.Refused, match=jump) as refusal:
        jr.train(config, obvious)
    jr.train(config, obvious, allow_change=["optimizer", "train.steps"])
    assert jump in caplog.text
    advice = str(refusal.value).split("has now, set ")[1].split(".\n")[0].split()
    jr.train(config, [f"run_dir={tmp_path}/cooled", "train.steps=10", *advice])
    assert rates(tmp_path / "cooled")[6:] == pytest.approx([0.003, 0.00225, 0.0015, 0.00075])


@full
@pytest.mark.parametrize(
    ("parent", "cooldown"),
    [
        (["optimizer.schedule=cosine"], 4),
        (["optimizer.schedule=linear", "optimizer.groups.0.match=bias"], 4),
        (["optimizer.warmup_steps=10"], 4),
        (WSD, 7),
    ],
)
def test_a_cooldown_from_a_fork_starts_at_the_rate_that_the_run_had(
    config, run_dir, tmp_path, caplog, parent, cooldown
):
    jr.train(config, parent)
    cooled = [*parent, *WSD, f"optimizer.cooldown_steps={cooldown}", "train.steps=10"]
    consent = ["optimizer.schedule", "optimizer.cooldown_steps", "train.steps"]
    whole, stopped = (fork(run_dir, tmp_path / name, 6).path for name in ("whole", "stopped"))
    baseline = jr.train(config, [*cooled, f"run_dir={whole}"], allow_change=consent)
    assert rates(whole)[6:] == pytest.approx(rates(run_dir)[5] * np.array([1, 0.75, 0.5, 0.25]))

    jr.train(config, [*cooled, f"run_dir={stopped}"], allow_change=consent)
    for step in (6, 8):
        lose_checkpoints_after(stopped, step)
        assert bits(jr.train(config, [*cooled, f"run_dir={stopped}"]).state) == bits(baseline.state)
        assert f"steps {step + 1}-10 run again: identical" in caplog.text
    assert "jumps" not in caplog.text


@full
def test_an_audit_follows_an_extension_and_a_cooldown_from_a_decay(config, run_dir, tmp_path):
    train_until(3, config, *WSD)
    jr.train(config, [*WSD, "train.steps=14"])
    assert audit(run_dir, 0, 14).passed

    other = [f"run_dir={tmp_path}/cosine", "optimizer.schedule=cosine"]
    jr.train(config, other)
    lose_checkpoints_after(tmp_path / "cosine", 6)
    jr.train(config, [*other, *WSD, "train.steps=10"], allow_change=["optimizer", "train"])
    assert audit(tmp_path / "cosine", 2, 10).passed


@full
def test_skipped_steps_do_not_count_towards_the_cooldown(config, run_dir, tmp_path):
    overrides = [*poisoned(config, tmp_path, [2]), *WSD]
    jr.train(config, overrides)
    lose_checkpoints_after(run_dir, 10)  # Steps 2 and 8 made no update.
    assert jr.train(config, [*overrides, "train.steps=14"]).step == 14


@full
def test_a_recovery_in_an_extended_run_needs_no_consent(run_dir):
    config = spikes.task_config(run_dir)
    train_until(3, config, *WSD)
    end = jr.train(config, [*WSD, "optimizer.cooldown_steps=5"]).step
    assert end < 30
    assert rates(run_dir)[-6:] == pytest.approx([0.01, 0.01, 0.008, 0.006, 0.004, 0.002])


def start_of_the_cooldown(config, *overrides):
    found = job.prepare(config, overrides).config.optimizer.cooldown_from
    return found and (found.step, found.share)


def test_cooldown_from_is_set_where_it_has_an_effect_and_outlasts_its_checkpoint(
    config, run_dir, caplog
):
    config["train"] = {"epochs": 2}  # 14 steps
    jr.train(config, ["optimizer.schedule=linear"])
    lose_checkpoints_after(run_dir, 8)
    assert start_of_the_cooldown(config, *WSD) is None
    now = [*WSD, "optimizer.cooldown_steps=6"]
    assert start_of_the_cooldown(config, *now) == (8, 0.5)
    assert start_of_the_cooldown(config, *now, "data.batch_size=2") is None
    assert start_of_the_cooldown(config, *WSD, "train.steps=12") == (8, 0.5)

    jr.train(config, now, allow_change=["optimizer"])
    lose_checkpoints_after(run_dir, 4)
    assert start_of_the_cooldown(config, *now) == (8, 0.5)
