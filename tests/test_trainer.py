import gc
import weakref

import jax
import numpy as np
import optax
import pytest

import jaxresume as jr
from tests.support.configs import mlp_config, train_until
from tests.support.runs import ROOT, assert_same_run, ending, history, saved_state, saves, steps

OWN_TASK = f"task={{name: '{ROOT}/tests/support/task.py:make_task'}}"


@pytest.fixture
def config(tmp_path):
    return mlp_config(tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [(), (OWN_TASK, "train.microbatch_size=4"), (OWN_TASK, "train.precision=float16")],
    ids=["mlp", "every kind of state, accumulated", "float16"],
)
def test_stops_in_warm_up_and_in_decay_end_on_the_baseline(config, tmp_path, run_dir, overrides):
    overrides = (*overrides, "checkpoint.every_steps=4")
    jr.train(config, [*overrides, f"run_dir={tmp_path}/baseline"])
    train_until(1, config, *overrides)
    train_until(12, config, *overrides)
    jr.train(config, overrides)
    assert_same_run(run_dir, tmp_path / "baseline")
    assert saves(tmp_path / "baseline") == [4, 7, 8, 12, 14, 16, 20, 21]
    assert len(set(saves(run_dir))) == len(saves(run_dir))
    rates = [row["metrics"]["learning_rate"] for row in history(run_dir)]
    assert rates[:5] == pytest.approx([0.002, 0.004, 0.006, 0.008, 0.01])
    assert rates[5:] == sorted(set(rates[5:]), reverse=True)


def test_evaluation_covers_every_record_with_the_weights_of_its_step(config, run_dir):
    model = jr.train(config, ["train.microbatch_size=8"]).model
    held_out = np.load(config["data"]["eval"])
    logits = model(held_out["x"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, held_out["y"]).mean()
    accuracy = (logits.argmax(-1) == held_out["y"]).mean()
    rows = history(run_dir)
    assert [row["step"] for row in rows if "eval" in row] == [7, 14, 21]
    assert rows[-1]["eval"] == pytest.approx(
        {"loss": float(loss), "accuracy": float(accuracy)}, rel=1e-5
    )
    assert accuracy > 0.7


def poisoned(config, tmp_path, bad_steps):
    arrays = dict(np.load(config["data"]["train"]))
    np.savez(tmp_path / "ids.npz", **arrays, id=np.arange(100))
    records = [16 * (step - 1) for step in bad_steps]
    data = [f"data.train={tmp_path}/ids.npz", "data.shuffle=false", "data.tail=drop"]
    return [OWN_TASK, f"task.poisoned={records}", *data]


def test_saves_keep_their_cadence_through_skipped_steps(config, tmp_path, run_dir, caplog):
    overrides = [*poisoned(config, tmp_path, [2, 3]), "train.precision=float16", "train.epochs=2"]
    overrides += ["checkpoint.every_steps=2"]
    jr.train(config, [*overrides, f"run_dir={tmp_path}/baseline"])
    train_until(3, config, *overrides)
    jr.train(config, overrides)
    assert_same_run(run_dir, tmp_path / "baseline")
    rows, state = history(run_dir), saved_state(run_dir)
    assert saves(tmp_path / "baseline") == [2, 4, 6, 8, 10, 12]
    assert [row["step"] for row in rows if row["skipped"] and row["loss"] is None] == [2, 3, 8, 9]
    assert (state["step"], state["updates"], state["loss_scale"]["scale"]) == (12, 8, 2**11)
    assert "Step 8 was not finite and is skipped (3 in all)" in caplog.text


def test_skips_in_a_row_are_counted_across_resumes_and_end_the_run(config, tmp_path, run_dir):
    overrides = [*poisoned(config, tmp_path, [2, 3, 4, 5]), "train.max_skipped_steps=4"]
    overrides += ["optimizer.schedule=constant", "checkpoint.every_steps=1"]
    jr.train(config, [*overrides, "train.steps=3"])
    for attempt in (2, 3):
        with pytest.raises(jr.Refused, match="diverged: 4 steps in a row, up to step 5"):
            jr.train(config, overrides)
        assert (steps(run_dir)[-1], ending(run_dir, attempt)["outcome"]) == (4, "diverged")


def test_more_steps_are_free_unless_they_reshape_the_schedule(config, run_dir):
    jr.train(config)
    with pytest.raises(jr.Refused, match=r"--allow-change train\.epochs"):
        jr.train(config, ["train.epochs=4"])
    assert jr.train(config, ["train.epochs=4"], allow_change=["train.epochs"]).step == 28
    assert history(run_dir)[-1]["examples"] == 400
    fixed = [f"run_dir={run_dir}-2", "optimizer.decay_steps=21"]
    jr.train(config, fixed)
    assert jr.train(config, [*fixed, "train.epochs=4"]).step == 28


def test_another_microbatch_size_keeps_the_records_and_the_step_total(config, tmp_path, run_dir):
    jr.train(config, [f"run_dir={tmp_path}/baseline"])
    train_until(3, config)
    with pytest.raises(jr.Refused, match=r"train\.microbatch_size: null -> 8"):
        jr.train(config, ["train.microbatch_size=8"])
    jr.train(config, ["train.microbatch_size=8"], allow_change=["train.microbatch_size"])
    batches = [[row["batch"] for row in history(run)] for run in (run_dir, tmp_path / "baseline")]
    assert batches[0] == batches[1]


def test_what_is_free_never_and_needs_consent(config, tmp_path, run_dir):
    train_until(3, config)
    never = {"seed=1": "seed: 0 -> 1", "task.hidden=[8]": r"task\.hidden", "data.tail=drop": "tail"}
    never |= {"optimizer.name=sgd": r"optimizer\.name", f"data.train={tmp_path}/eval.npz": "data"}
    for override, message in never.items():
        with pytest.raises(jr.Refused, match=f"(?s){message}.*init_from="):
            jr.train(config, [override], allow_change=[override.partition("=")[0]])
    for override in ("task.dropout=0", "optimizer.b1=0.5", "optimizer.clip_norm=1"):
        with pytest.raises(jr.Refused, match=f"--allow-change {override.partition('=')[0]}"):
            jr.train(config, [override])
    (tmp_path / "train.npz").rename(tmp_path / "moved.npz")
    free = [f"data.train={tmp_path}/moved.npz", "data.eval=null", "data.prefetch=9"]
    free += ["checkpoint.keep_last=3", "optimizer.b1=0.9", "train.hang_timeout=1h"]
    assert jr.train(config, free).step == 21


def test_init_from_takes_the_weights_and_nothing_else(config, tmp_path, run_dir):
    source = jr.train(config)
    new = [f"run_dir={tmp_path}/new", "seed=5", "optimizer={name: sgd, learning_rate: 0}"]
    result = jr.train(config, [*new, f"init_from={run_dir}", "train.steps=2"])
    np.testing.assert_equal(*(saved_state(run)["params"] for run in (run_dir, tmp_path / "new")))
    assert (source.state["updates"], result.state["updates"]) == (21, 2)
    other = f"run_dir={tmp_path}/other"
    with pytest.raises(jr.Refused, match=r"no checkpoint at .*/7\. The steps beside it are 14, 21"):
        jr.train(config, [other, f"init_from={run_dir}/checkpoints/7"])
    for hidden in ("[48, 8]", "[48, 16, 3]"):
        with pytest.raises(jr.Refused, match="does not fit this model"):
            jr.train(config, [other, f"init_from={run_dir}", f"task.hidden={hidden}"])
    assert not (tmp_path / "other").exists()


def test_a_task_is_found_by_its_module(config):
    task = "task={name: 'tests.support.task:make_task', width: 4}"
    assert jr.train(config, [task, "train.steps=1"]).model.layers[0].kernel.shape == (6, 4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.name=mpl", "Did you mean mlp"),
        ("task.hiden=[4]", r"Did you mean task\.hidden"),
        ("task.dropout=1.5", r"task\.dropout must be less than 1"),
        ("task.classes=2", r"holds 2, outside 0\.\.1"),
        ("task={name: gpt}", "needs an array named tokens"),
        ("task.name=absent.py:make", "No such task file"),
        ("task.name=absent.module:make", "No module named absent"),
        ("task.name=tests.support.task:make_tsk", "Did you mean make_task"),
        ("optimizer.name=adamww", "Did you mean adamw"),
        ("optimizer.learning_rat=1", r"Did you mean optimizer\.learning_rate"),
        ("optimizer.b1=high", "must be a"),
        ("optimizer={name: sgd, momentum: high}", "momentum='high'"),
        ("checkpoint={keep_best: 1, best_metric: acuracy, best_mode: max}", "mean accuracy"),
        ("mesh.fsdp=3", "do not fit the 4 devices"),
        ("train.fixed_reduction=true", r"needs train\.microbatch_size"),
        ("data.train=absent.npz", "No such file"),
        ("data.train=null", r"data\.train is missing"),
        ("data.batch_size=6", "among 4 devices"),
        ("eval.prompt=hello", "cannot write text"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_written(config, run_dir, override, message):
    with pytest.raises(jr.Refused, match=message):
        jr.train(config, [override])
    assert not run_dir.exists()


@pytest.mark.parametrize("key", ["train", "eval"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"y": np.full(9, -1)}, "holds -1"),
        ({"y": np.full(9, 2**32 + 1)}, "4294967297"),
        ({"y": np.full(9, 0.5)}, "must hold integers"),
        ({"id": np.full(9, 2**31)}, "32 bits"),
        ({"x": np.zeros((9, 7))}, "must be the same"),
        ({"x": np.zeros((0, 6)), "y": np.zeros(0, int)}, "empty"),
    ],
)
def test_bad_data_is_refused_not_clipped(config, tmp_path, run_dir, key, columns, message):
    np.savez(tmp_path / "bad.npz", **{"x": np.zeros((9, 6)), "y": np.arange(9) % 3, **columns})
    with pytest.raises(jr.Refused, match=message):
        jr.train(config, [f"data.{key}={tmp_path}/bad.npz"])
    assert not run_dir.exists()


def test_the_optimizers_state_is_freed_with_the_result(config):
    """A sweep's next run needs that memory, and cannot wait for the cycle collector."""
    gc.disable()
    try:
        result = jr.train(config, ["train.steps=2"])
        largest = weakref.ref(max(jax.tree.leaves(result.state["optimizer"]), key=np.size))
        assert largest() is not None
        del result
        assert largest() is None
    finally:
        gc.enable()
