"""Named evaluation sets, from the config to the history, the best checkpoint and the audit."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxresume as jr
from jaxresume import eval_sets, job
from jaxresume.config.load import load
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.tools import recorded_config
from jaxresume.tools.audit.audit import audit
from jaxresume.tools.compare import compare
from jaxresume.tools.drill.drill import drill
from jaxresume.tools.inspect import inspect
from jaxresume.tools.runs import runs
from jaxresume.tools.status import Evaluated, status
from jaxresume.training.program import Program
from tests.support.configs import mlp_config, train_until, write_blobs, write_config
from tests.support.runs import assert_same_run, history, steps

# With no learning, every score equals the first. So the first is the best on its data.
STILL = ("optimizer.learning_rate=0", "eval.every_steps=2", "checkpoint.every_epochs=null")


@pytest.fixture
def config(tmp_path):
    sets = {
        "web": write_blobs(tmp_path / "web.npz", 21, seed=2),
        "code": write_blobs(tmp_path / "code.npz", 9, seed=3),
    }
    return {**mlp_config(tmp_path), "eval": {"sets": sets}}


def evaluations(run):
    return {row["step"]: row["eval"] for row in history(run) if "eval" in row}


def step_of(run, choice):
    return int(Path(inspect(run, choice).path).name)


def test_a_set_has_the_figures_that_it_would_have_alone(config, tmp_path, run_dir):
    train_until(9, config, "log.tensorboard=true")
    state = jr.train(config, ["log.tensorboard=true"]).state
    alone = ["eval.sets=null", f"data.eval={tmp_path}/web.npz", f"run_dir={tmp_path}/alone"]
    jr.train(config, alone)
    found, wanted = evaluations(run_dir), evaluations(tmp_path / "alone")
    assert list(found) == [7, 14, 21]
    assert list(found[21]) == [f"{x}{y}" for x in ("", "code/", "web/") for y in wanted[21]]
    for step, metrics in wanted.items():
        assert {name: found[step][f"web/{name}"] for name in ("loss", "accuracy")} == metrics
        assert len({found[step][f"{x}loss"] for x in ("", "code/", "web/")}) == 3
    assert status(run_dir).evaluation == Evaluated(21, found[21])
    assert b"eval/code/loss" in b"".join(x.read_bytes() for x in run_dir.glob("tensorboard/*"))

    again = job.prepare(config, ["data.eval=null", "eval.sets.web=null"])
    program = Program(again.task, again.config, jax.devices())
    only_code = eval_sets.evaluate(eval_sets.open_sets(again.task, again.config), program, state)
    assert only_code == {name: x for name, x in found[21].items() if name.startswith("code/")}


def test_a_set_that_only_one_run_has_is_no_difference(config, tmp_path, run_dir):
    jr.train(config, ["train.steps=2"])
    for name, change in {"fewer": "null", "other": f"{tmp_path}/code.npz"}.items():
        jr.train(config, ["train.steps=2", f"eval.sets.web={change}", f"run_dir={tmp_path}/{name}"])
    assert compare(run_dir, tmp_path / "fewer").identical
    assert compare(run_dir, tmp_path / "other").first_difference.what == "eval"


@pytest.mark.parametrize(
    ("metric", "changed", "starts_anew"),
    [
        ("code/loss", ("eval.sets.web", "eval.sets.added", "data.eval"), False),
        ("code/accuracy", ("eval.sets.code",), True),
        ("loss", ("eval.sets.code", "eval.sets.added"), False),
    ],
)
def test_only_the_metrics_own_data_starts_the_count_and_the_ranking_anew(
    config, tmp_path, run_dir, metric, changed, starts_anew
):
    rules = [*STILL, f"checkpoint.best_metric={metric}", "checkpoint.keep_best=1"]
    rules += ["eval.patience=5", "checkpoint.keep_last=1"]
    train_until(5, config, *rules)
    first_on_new_data = min(x for x in range(2, 22, 2) if x not in evaluations(run_dir))
    # The same content at another path is the same data.
    moved = f"eval.sets.code={shutil.copy(tmp_path / 'code.npz', tmp_path / 'moved.npz')}"
    other = write_blobs(tmp_path / "other.npz", 11, seed=4)
    last = jr.train(config, [*rules, moved, *(f"{key}={other}" for key in changed)]).step
    best = first_on_new_data if starts_anew else 2
    assert last == best + 10
    assert steps(run_dir) == sorted({2, best, last})
    assert step_of(run_dir, "best") == runs(run_dir)[0].best.step == best


def test_a_loop_of_ones_own_names_its_sets(run_dir):
    def loop(last, web):
        def evaluate(state):
            sets = {"web": web, "code": 1}
            streams = {k: jr.Stream({"x": np.full(4, x)}, batch_size=4) for k, x in sets.items()}
            means = {k: next(run.batches(x, k))["x"].mean() for k, x in streams.items()}
            return {f"{name}/perplexity": x + state["n"] for name, x in means.items()}

        data = jr.Stream({"x": np.zeros(4)}, batch_size=4, epochs=last)
        rules = {"keep_last": 1, "keep_best": 1, "best_metric": "code/perplexity"}
        with jr.Run(run_dir, {"n": 0}, data, evaluate=evaluate, **rules) as run:
            for _ in run:
                run.state = {"n": run.state["n"] + 1}
            with pytest.raises(jr.Refused, match="a name of letters"):
                run.batches(data, "a/b")

    loop(2, web=5)
    loop(5, web=6)
    assert steps(run_dir) == [1, 5]
    assert step_of(run_dir, "min:code/perplexity") == 1
    assert step_of(run_dir, "min:web/perplexity") == 5
    assert set(History(RunDirectory(run_dir)).evaluation(5).sets) == {"code", "web"}


def test_a_set_may_be_columns_and_is_found_again_from_elsewhere(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for key, column in np.load("web.npz").items():
        np.save(f"{key}.npy", column)
    sets = "eval.sets={parts: {x: x.npy, y: y.npy}, web: web.npz}"
    jr.train(config, [sets, "data.eval=null", "train.steps=1", "run_dir=run"])
    (found,) = evaluations("run").values()
    assert "loss" not in found
    assert found["parts/loss"] == found["web/loss"]
    monkeypatch.chdir("/")
    run = RunDirectory(tmp_path / "run")
    assert recorded_config.config_of(run, run.latest()).eval.sets == {
        "parts": {key: f"{tmp_path}/{key}.npy" for key in "xy"},
        "web": f"{tmp_path}/web.npz",
    }


OWN_TASK = """
import dataclasses, grain, numpy as np, jaxresume as jr
from jaxresume.tasks import mlp

def make_task(data: jr.TaskData):
    batch = {key: x[:8] for key, x in np.load(data.eval_sets["code"].name).items()}
    piped = grain.MapDataset.source([batch]).to_iter_dataset()
    sets = {"piped": piped, "rows": batch, "web": batch}
    return dataclasses.replace(mlp.make_task(data), eval_sets=sets, perplexity=True)
"""


def test_a_task_brings_sets_of_its_own_and_asks_for_perplexity(config, tmp_path, run_dir):
    (tmp_path / "own.py").write_text(OWN_TASK)
    config["task"] = {"name": f"{tmp_path}/own.py:make_task"}
    jr.train(config, ["train.steps=1", "eval.patience=1", "checkpoint.best_metric=piped/loss"])
    found = evaluations(run_dir)[1]
    assert found["piped/loss"] == pytest.approx(found["rows/loss"])
    assert found["web/loss"] != pytest.approx(found["rows/loss"])  # The config's goes first.
    assert found["web/perplexity"] == pytest.approx(np.exp(found["web/loss"]))
    assert "web/bits_per_byte" not in found


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.sets={a/b: x.npz}"], r"eval\.sets\.a/b must have a name of letters"),
        (["eval.sets={'': x.npz}"], "must have a name of letters"),
        (["eval.sets=[a.npz, b.npz]"], r"must give each set a name, as in \{code: PATH"),
        (["eval.sets.a={b: {path: x.npz}}"], r"eval\.sets\.a must be one set"),
        (["eval.sets.a=TMP/absent.npz"], r"eval\.sets\.a: .*absent\.npz"),
        (["eval.sets.a=TMP/labels.npz"], r"labels\.npz holds 7, outside 0\.\.2"),
        (["eval.sets.a=TMP/wide.npz"], r"\(5,\) in .*wide\.npz"),
        (["data.eval={a: TMP/web.npz, b: TMP/code.npz}"], r"under eval\.sets"),
        (["data.eval={a: {path: a}}"], r"under eval\.sets"),
        (["eval.patience=1", "checkpoint.best_metric=cod/loss"], "mean code/loss"),
        (["eval.patience=1", "checkpoint.best_metric=ru/loss"], "no evaluation set ru"),
        (["eval.patience=1", "data.eval=null"], "name the set too: code/loss, web/loss"),
    ],
)
def test_a_bad_set_is_refused_before_anything_is_written(
    config, tmp_path, run_dir, overrides, message
):
    np.savez(tmp_path / "labels.npz", x=np.zeros((2, 6), "float32"), y=[0, 7])
    np.savez(tmp_path / "wide.npz", x=np.zeros((2, 5), "float32"), y=[0, 1])
    with pytest.raises(jr.Refused, match=message):
        jr.train(config, [x.replace("TMP", str(tmp_path)) for x in overrides])
    assert not run_dir.exists()


def test_a_new_best_metric_does_not_cost_the_best_step_by_the_earlier_one(config, run_dir):
    rules = ["checkpoint={keep_best: 1, keep_last: 1}", "optimizer.schedule=constant", *STILL]
    jr.train(config, [*rules, "train.steps=4", "checkpoint.best_metric=web/loss"])
    assert steps(run_dir) == [2, 4]
    config["eval"]["sets"]["new"] = config["eval"]["sets"]["code"]
    jr.train(config, [*rules, "train.steps=8", "checkpoint.best_metric=new/loss"])
    assert steps(run_dir) == [2, 6, 8]
    assert (step_of(run_dir, "best"), step_of(run_dir, "min:web/loss")) == (6, 2)
    jr.train(config, [*rules, "train.steps=10", "checkpoint.keep_best=0"])
    assert steps(run_dir) == [10]


def test_names_and_paths_stay_as_they_are_typed(config):
    sets = load(config, ["eval.sets={2024: 007}", "eval.sets.all=*.txt"]).eval.sets
    assert sets == {"2024": "007", "all": "*.txt"}


def test_a_set_that_is_trained_on_gets_a_warning(config, caplog):
    job.prepare(config, [f"eval.sets.seen={config['data']['train']}"])
    assert "The training data includes" in caplog.text


@pytest.mark.full
@pytest.mark.process
def test_a_kill_between_two_sets_ends_on_the_baseline(config, tmp_path, run_dir, processes):
    path, best = write_config(tmp_path, config), "checkpoint={keep_best: 1, best_metric: web/loss}"
    processes.train(path, best, f"run_dir={tmp_path}/baseline").ends(0)
    processes.train(path, best, faults=[["evaluation", 2, "SIGTERM"]]).ends(75)
    processes.train(path, best, faults=[["evaluation", 6, "SIGKILL"]]).ends(-9)
    processes.train(path, best).ends(0)
    assert_same_run(run_dir, tmp_path / "baseline")
    assert drill(path, [best], devices=[1]).passed


@pytest.mark.full
@pytest.mark.process
def test_an_audit_evaluates_the_sets_that_each_attempt_had(config, tmp_path, run_dir, caplog):
    train_until(9, config, "eval.sets.web=null", "data.eval=null", "checkpoint.keep_last=null")
    jr.train(config, ["checkpoint.keep_last=null"])
    moved = shutil.move(tmp_path / "web.npz", tmp_path / "moved.npz")
    with pytest.raises(jr.Refused, match=r"eval\.sets\.NAME=PATH"):
        audit(run_dir, 0, 21)
    with pytest.raises(jr.Refused, match="no set of that name"):
        audit(run_dir, 0, 21, overrides=[f"eval.sets.wbe={moved}"])
    caplog.clear()
    for web in (moved, "null"):
        overrides = [f"eval.sets.web={web}", f"data.eval={tmp_path}/eval.npz"]
        verdict = audit(run_dir, 0, 21, overrides=overrides)
        assert (verdict.passed, verdict.evaluations) == (True, 3)
    assert "has no effect" not in caplog.text  # The set was there in one attempt.
    verdict = audit(run_dir, 0, 21, overrides=["data.eval=null"])
    assert (verdict.passed, verdict.evaluations) == (True, 0)
    verdict = audit(run_dir, 0, 21, overrides=[f"eval.sets.web={tmp_path}/code.npz"])
    assert (verdict.step, verdict.what) == (14, "evaluation")
