import json
import os
import shutil
import signal
from dataclasses import replace

import grain
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint import manifest
from jaxresume.errors import Refused
from jaxresume.run.directory import lines, recoveries
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.run.directory.rows import Row
from jaxresume.tools import recorded_config
from jaxresume.tools.audit import differences, route
from jaxresume.tools.audit.audit import audit
from jaxresume.tools.audit.differences import Difference, Findings
from jaxresume.tools.audit.verdict import Audit, judged
from jaxresume.tools.fork import fork
from tests.support import hosts, spikes
from tests.support.configs import mlp_config, train_until, write_blobs, write_config
from tests.support.pipelines import task_config
from tests.support.runs import ROOT, flip_a_bit, largest_file, on_disk, steps

process, full = pytest.mark.process, pytest.mark.full

KEEP_ALL = {"every_steps": 5, "keep_last": None}
UNDOING = {"back_to": 13, "undone_through": 9}
OWN_TASK = """
import os

import jax
import numpy as np
import optax
from flax import nnx

import jaxresume as jr


def make_task(noise: float = 0.1):
    print("a task may print")

    def loss(model, batch, rngs):
        scale = jax.pure_callback(glitch, jax.ShapeDtypeStruct((), "float32"), batch["x"])
        logits = model(nnx.relu(batch["x"])) * scale
        return jr.Loss(optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]))

    def transform(record, generator):
        return {**record, "x": record["x"] + generator.normal(0, noise, 6).astype("float32")}

    return jr.Task(model=lambda rngs: nnx.Linear(6, 3, rngs=rngs), loss=loss, transform=transform)


calls = []


def glitch(_):
    calls.append(None)
    return np.float32(1.001 if str(len(calls)) == os.environ.get("GLITCH_AT") else 1)
"""


def make_poisoned_pipeline(poisoned):
    task = spikes.make_task(poisoned)
    batches = [{key: x[at : at + 8] for key, x in task.train.items()} for at in range(0, 240, 8)]
    return replace(task, train=grain.MapDataset.source(batches).to_iter_dataset())


def config_in(folder, **sections):
    return {**mlp_config(folder), "checkpoint": KEEP_ALL, **sections}


@pytest.fixture
def run(job, tmp_path):
    """A copy of a finished run, which keeps steps 20 and 21."""
    return shutil.copytree(job.baseline, tmp_path / "copy")


@pytest.fixture
def own(tmp_path, processes):
    """Trains a task of one's own with relative paths, in its folder."""
    home = tmp_path / "home"
    home.mkdir()
    (home / "task.py").write_text(OWN_TASK)
    write_blobs(home / "train.npz", 100)
    config = {
        "run_dir": "runs/a",
        "task": {"name": "task.py:make_task"},
        "data": {"train": "train.npz", "batch_size": 16},
        "train": {"steps": 10},
        "checkpoint": KEEP_ALL,
    }
    path = write_config(home, config)

    def train(*overrides, **variables):
        env = {"PYTHONPATH": str(ROOT), **variables}
        processes.train(path, *overrides, cwd=home, env=env).ends(0)
        return home / "runs/a"

    return train


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def edit_history(run, step, change, attempt=1):
    """With right checksums. `change` gives the new line, or None to drop it."""
    file = run / f"attempts/{attempt}/history/0.jsonl"
    old = lines.decode(file, file.read_bytes())
    new = (change(line) if line["step"] == step else line for line in old)
    file.write_bytes(lines.HEADER + b"".join(map(lines.encode, filter(None, new))))


def edit_environment(run, **values):
    file = run / "attempts/1/attempt.json"
    attempt = json.loads(file.read_text())
    attempt["conditions"]["environment"] |= values
    file.write_text(json.dumps(attempt))


def where(verdict):
    assert not verdict.passed
    return verdict.step, verdict.what


@process
def test_a_sound_run_passes_from_its_beginning_and_is_untouched(processes, job, tmp_path):
    before, scratch = on_disk(job.baseline), tmp_path / "not/there/yet"
    command = ["audit", job.baseline, "--from=0", "--to=20", "--json", f"--scratch={scratch}"]
    # The run had one device, and its cosine ends at step 21.
    verdict = json.loads(processes.jaxresume(*command, devices=2).ends(0).out)
    assert verdict["passed"]
    assert (verdict["from_step"], verdict["to_step"], verdict["evaluations"]) == (0, 20, 2)
    assert on_disk(job.baseline) == before
    assert not list(scratch.iterdir())


@process
@full
def test_a_consistent_checkpoint_of_another_run_fails(processes, job, train, run, run_dir):
    train("optimizer.learning_rate=0.02").ends(0)
    shutil.rmtree(run / "checkpoints/21")
    shutil.copytree(run_dir / "checkpoints/21", run / "checkpoints/21")
    out = processes.jaxresume("audit", run).ends(1).out
    assert out.startswith("FAILED at step 21, in the checkpoint.")
    assert "optimizer.learning_rate" in out
    assert "  params/" in out


@process
def test_the_stored_bytes_of_the_last_checkpoint_are_verified(run):
    flip_a_bit(largest_file(run / "checkpoints/21"))
    verdict = audit(run)
    assert where(verdict) == (21, "checkpoint")
    assert verdict.leaves


@process
def test_missing_or_damaged_history_fails(run):
    edit_history(run, 21, lambda line: None)
    assert where(audit(run)) == (21, "history")
    edit(run / "attempts/1/history/0.jsonl", '{"step":9,"epoch":1', '{"step":9,"epoch":2')
    assert where(audit(run, 0)) == (9, "history")
    shutil.rmtree(run / "attempts/1")
    assert where(audit(run, 0)) == (1, "history")


@process
def test_bad_input_is_refused(run, tmp_path):
    cases = {
        "no step 3. Choose from: 20, 21": (3,),
        "must lie before": (21, 20),
        "'soon' is not a step": (0, "soon"),
        "run's own settings": (0, 21, ["optimizer.learning_rate=1"]),
        "trains with the run's own": (0, 21, ["data.train.a.weight=1"]),
        "no source of that name": (0, 21, ["data.train.a.path=x"]),
    }
    for message, arguments in cases.items():
        with pytest.raises(Refused, match=message):
            audit(run, *arguments)
    with pytest.raises(Refused, match="There is no run"):
        audit(tmp_path / "none")
    with pytest.raises(Refused, match="lies in the run"):
        audit(run, scratch=run / "scratch")
    assert not (run / "scratch").exists()
    (run / "attempts/1/attempt.json").unlink()
    with pytest.raises(Refused, match="config of attempt 1 is not known"):
        audit(run)


@process
def test_a_checkpoint_that_is_pruned_meanwhile_is_not_taken_for_damage(run, monkeypatch):
    copy = route.transfer.copy_file

    def prune_first(source, target):
        shutil.rmtree(run / "checkpoints/20", ignore_errors=True)
        copy(source, target)

    monkeypatch.setattr(route.transfer, "copy_file", prune_first)
    with pytest.raises(Refused, match="has no step 20"):
        audit(run, 20, 21)


def test_a_loop_of_ones_own_is_refused_with_the_way_out(run_dir):
    stream = jr.Stream({"x": np.arange(8)}, batch_size=4, epochs=2)
    with jr.Run(run_dir, {"sum": np.zeros(())}, stream) as run:
        for batch in run:
            run.state = {"sum": run.state["sum"] + np.sum(batch["x"])}
    with pytest.raises(Refused, match=r"loop of your own.*jaxresume fork \S+ COPY --step 2"):
        audit(run_dir)


def test_a_difference_that_this_machine_may_cause_is_no_verdict():
    begun, other = Audit(False, 1, 9, [1]), Difference(4, "loss", "", "Another processor.")
    with pytest.raises(Refused, match="nothing is proven for or against"):
        judged(begun, Findings(other))
    assert where(judged(begun, Findings(other, changed_data="Other data."))) == (4, "data")
    assert judged(begun, Findings(doubt="Another processor.")).passed


def test_a_released_runs_config_is_rebuilt_from_anywhere(tmp_path, monkeypatch):
    home = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "[home]")
    monkeypatch.chdir(tmp_path)
    directory = RunDirectory(home / "run")
    saved = [manifest.read(directory.checkpoints.of(step)) for step in (3, 7)]
    attempts = [recorded_config.attempt_of(directory, one) for one in saved]
    assert [attempt.number for attempt in attempts] == [1, 2]
    config = recorded_config.config_of(directory, attempts[0])
    assert (config.data.train, config.run_dir) == (str(home / "train.npz"), str(home / "run"))
    assert (config.optimizer.layer_by_layer, config.train.reduction_version) == (False, 1)
    assert "shuffle" not in config.data.model_fields_set
    shutil.copy(home / "train.npz", tmp_path)
    moved = recorded_config.config_of(directory, attempts[0], ["data.train=train.npz"])
    assert (moved.data.train, moved.data.eval) == (str(tmp_path / "train.npz"), config.data.eval)


def test_each_part_of_a_row_is_compared():
    row = Row(9, 1, 16, 132, "b", "r", 0.5, False, 0.0, {"gradient_norm": 1.0})
    assert differences.of_rows(row, replace(row, time=1.0)) is None
    cases = {
        "records": [{"epoch": 2}, {"offset": 0}, {"examples": 0}, {"records": "x", "batch": "x"}],
        "batch": [{"batch": "x", "loss": 1.0}],
        "loss": [{"loss": None}, {"skipped": True}, {"epoch_loss": 0.5}],
        "metrics": [{"metrics": None}, {"metrics": {"gradient_norm": 2.0}}],
    }
    for what, changes in cases.items():
        assert {differences.of_rows(row, replace(row, **one)).what for one in changes} == {what}


@process
@full
def test_an_edited_row_is_named_though_its_checksum_holds(run):
    edit_history(run, 9, lambda line: {**line, "loss": float(np.nextafter(line["loss"], 9))})
    verdict = audit(run, 0)
    assert (*where(verdict), verdict.leaves) == (9, "loss", [])
    assert "the weights are right" in verdict.detail


@process
@full
@pytest.mark.parametrize("pipeline", [False, True])
def test_a_recovery_from_a_spike_is_followed(run_dir, pipeline):
    config = spikes.task_config(run_dir)
    if pipeline:
        config["task"]["name"] = f"{__name__}:make_poisoned_pipeline"
        config["train"]["steps"] = 22
    jr.train(config)
    assert [outcome for _, outcome, _ in spikes.outcomes(run_dir)] == ["skipped"]
    assert audit(run_dir, 0).passed
    if not pipeline:
        directory = RunDirectory(run_dir)
        recoveries.write(directory, 9, replace(recoveries.read(directory), gaps={14: 5}))
        assert where(audit(run_dir, 0)) == (14, "records")
        recoveries.write(directory, 9, replace(recoveries.read(directory), **UNDOING))
        with pytest.raises(Refused, match="about to undo the steps after 13"):
            audit(run_dir, 0)


@process
@full
def test_other_evaluations_fail_unless_they_are_left_out(run, tmp_path):
    other = write_blobs(tmp_path / "other.npz", 37, seed=5)
    assert where(audit(run, overrides=[f"data.eval={other}"])) == (21, "evaluation")
    verdict = audit(run, overrides=["data.eval=null"])
    assert (verdict.passed, verdict.evaluations) == (True, 0)


@process
@full
def test_a_damaged_first_checkpoint_and_a_moved_cursor_fail(run):
    path = run / "checkpoints/21"
    saved = manifest.read(path)
    edit(path / "data/data.json", '"offset": 0', '"offset": 16')
    files = {name: x for name, x in manifest.list_files(path).items() if name in saved.files}
    manifest.write(path, replace(saved, files=files))
    verdict = audit(run)
    assert where(verdict) == (21, "checkpoint")
    assert "another place in the data" in verdict.detail
    flip_a_bit(largest_file(run / "checkpoints/20"))
    assert where(audit(run)) == (20, "checkpoint")


@process
@full
def test_another_machine_is_never_held_against_the_run(run):
    edit_environment(run, processor="another")
    assert audit(run).passed
    edit_history(run, 21, lambda line: {**line, "loss": 1.0} if "batch" in line else line)
    with pytest.raises(Refused, match=r'nothing is proven.*processor: "another" ->'):
        audit(run)
    edit_environment(run, device="TPU v5 lite", devices=8)
    with pytest.raises(Refused, match="ran on 8 x TPU v5 lite"):
        audit(run)


@process
@full
def test_each_consented_change_holds_from_its_step(tmp_path):
    config = config_in(tmp_path, log={"tracker": f"{tmp_path}/tracker.py:track"})
    (tmp_path / "tracker.py").write_text(
        "import contextlib\ntrack = lambda run: contextlib.nullcontext(lambda *_: None)"
    )
    other = write_blobs(tmp_path / "other.npz", 20, seed=5)
    changes = ["optimizer.learning_rate=0.03", f"data.eval={other}"]
    train_until(2, config)
    train_until(6, config)
    train_until(11, config, *changes, allow_change=["optimizer"])
    changes += ["data.batch_size=24", "mesh.fsdp=2"]
    train_until(16, config, *changes, allow_change=["data.batch_size"])
    jr.train(config, [*changes, "train.epochs=5"], allow_change=["train.epochs"])
    (tmp_path / "tracker.py").write_text("raise AssertionError")
    verdict = audit(tmp_path / "run", 0)
    assert (verdict.passed, verdict.attempts) == (True, [1, 2, 3, 4, 5])
    # A stop falls one or two steps after its signal, and leaves its evaluation to the next attempt.
    directory = RunDirectory(tmp_path / "run")
    stops = {attempt.step for attempt in directory.attempts()}
    evaluated = {row.step for row in History(directory, attempt=5).rows() if row.evaluation}
    assert verdict.evaluations == len(evaluated - stops) >= 3
    assert len(verdict.notes) == len(evaluated & stops)


@process
@full
def test_a_mixture_with_new_weights_a_new_source_and_a_moved_one(tmp_path):
    paths = {name: write_blobs(tmp_path / f"{name}.npz", 50, ord(name)) for name in "abc"}
    data = {"train": {name: {"path": paths[name]} for name in "ab"}, "batch_size": 16}
    config = config_in(tmp_path, data=data, train={"steps": 15})
    train_until(3, config)
    train_until(8, config, "data.train.a.weight=3", allow_change=["data.train"])
    os.rename(paths["a"], tmp_path / "moved.npz")
    later = [f"data.train.a.path={tmp_path}/moved.npz", f"data.train.c.path={paths['c']}"]
    jr.train(config, later, allow_change=["data.train"])
    os.rename(paths["c"], tmp_path / "new.npz")
    assert audit(tmp_path / "run", 0, 15, [f"data.train.c.path={tmp_path}/new.npz"]).passed


@process
@full
def test_a_fork_with_skipped_steps_and_an_early_stop(tmp_path):
    config = config_in(tmp_path, eval={"every_steps": 2, "patience": 4, "min_delta": 9})
    jr.train(config, ["eval.patience=null"])
    fork(tmp_path / "run", tmp_path / "fork", 5, ["6:7", "9:9"])
    assert jr.train(config, [f"run_dir={tmp_path}/fork"]).step < 18
    shutil.rmtree(tmp_path / "run")
    for first, last in ((0, "latest"), (0, 5)):
        assert audit(tmp_path / "fork", first, last).passed


@process
@full
def test_lora_from_a_run_that_has_moved_on(tmp_path):
    base = config_in(tmp_path, optimizer={})
    jr.train(base, ["train.epochs=1"])
    tuned = tmp_path / "tuned"
    jr.train(base, [f"run_dir={tuned}", f"init_from={tmp_path}/run", "train.lora={rank: 2}"])
    jr.train(base, ["train.epochs=2"])
    assert audit(tuned, 0).passed
    shutil.rmtree(tmp_path / "run/checkpoints/7")
    with pytest.raises(Refused, match="has saved since this run took its weights"):
        audit(tuned, 0)
    shutil.rmtree(tmp_path / "run")
    assert audit(tuned, 5).passed
    flip_a_bit(largest_file(next((tuned / "frozen").iterdir())))
    assert where(audit(tuned, 5)) == (21, "checkpoint")


@process
@full
def test_a_pipeline_over_attempts_on_other_device_counts(processes, tmp_path, run_dir):
    config = {**task_config(run_dir), "checkpoint": KEEP_ALL}
    train_until(2, config)
    train_until(6, config, "optimizer.learning_rate=0.01", allow_change=["optimizer"])
    path = write_config(tmp_path, config)
    processes.train(path, "optimizer.learning_rate=0.01", devices=2).ends(0)
    verdict = audit(run_dir, 0)
    assert (verdict.passed, verdict.attempts) == (True, [1, 2, 3])
    first, last = (run_dir / f"checkpoints/{step}" for step in (5, 10))
    saved = manifest.read(last)
    position = json.loads((last / "data/data.json").read_text())
    position["pipeline"] = json.loads((first / "data/data.json").read_text())["pipeline"]
    (last / "data/data.json").write_text(json.dumps(position))
    files = {name: x for name, x in manifest.list_files(last).items() if name in saved.files}
    manifest.write(last, replace(saved, files=files))
    assert "leads to another batch" in audit(run_dir, 5, 10).detail


@process
@full
@pytest.mark.parametrize("kind", ["stream", "fixed", "pipeline"])
def test_a_run_on_two_hosts(processes, loopback_only, tmp_path, run_dir, kind):
    config = config_in(tmp_path)
    if kind == "pipeline":
        config = {**task_config(run_dir, rows=4), "checkpoint": KEEP_ALL}
    if kind == "fixed":
        config["train"] |= {"fixed_reduction": True, "microbatch_size": 4}
    path = write_config(tmp_path, config)
    hosts.start(processes, loopback_only, 2, path, "mesh.fsdp=2", devices=2).ends(0)
    done = processes.jaxresume("audit", run_dir, "--from=5", prefix=loopback_only).ends(0)
    assert done.out.startswith("PASSED: checkpoint 5 leads to")


@process
@full
def test_an_edited_task_and_changed_data_fail_from_another_folder(own, processes, tmp_path):
    run, home = own(), tmp_path / "home"
    assert json.loads(processes.jaxresume("audit", run, "--from=5", "--json").ends(0).out)["passed"]
    edit(home / "task.py", "nnx.relu", "nnx.tanh")
    verdict = audit(run, 5)
    assert (*where(verdict), "params/kernel" in verdict.leaves) == (6, "loss", True)
    (home / "task.py").write_text(OWN_TASK.replace("= 0.1", "= 0.2"))
    verdict = audit(run, 5)
    assert (*where(verdict), "task.noise: 0.1 -> 0.2" in verdict.detail) == (6, "batch", True)
    (home / "task.py").unlink()
    with pytest.raises(Refused, match=r"No such task file.*task.name=FILE:FUNCTION"):
        audit(run, 5)
    (tmp_path / "moved.py").write_text(OWN_TASK)
    moved = [f"task.name={tmp_path}/moved.py:make_task"]
    assert audit(run, 5, 10, moved).passed
    write_blobs(home / "train.npz", 100, seed=1)
    assert where(audit(run, 5, 10, moved)) == (6, "data")
    (tmp_path / "moved.py").write_text("1 / 0")
    assert "ZeroDivisionError" in processes.jaxresume("audit", run, *moved).ends(2).err


@process
@full
def test_a_one_time_fault_is_found_at_its_step(own):
    run = own(GLITCH_AT="8")
    verdict = audit(run, 0)
    assert where(verdict) == (8, "loss")
    assert "params/kernel" in verdict.leaves


@process
@full
def test_code_that_was_changed_with_consent_is_not_held_against_the_run(own, tmp_path):
    run = own()
    edit(tmp_path / "home/task.py", "nnx.relu", "nnx.tanh")
    own("train.steps=15", "--allow-change=step.code")
    assert audit(run, 10).passed
    with pytest.raises(Refused, match=r"After step 10 the run had consent to change step\.code"):
        audit(run, 5)


@process
@full
def test_a_transform_that_was_changed_with_consent_is_not_held_against_the_run(own, tmp_path):
    run = own()
    edit(tmp_path / "home/task.py", "normal(0,", "normal(1,")
    own("train.steps=15", "--allow-change=data.transform")
    assert audit(run, 10).passed
    with pytest.raises(
        Refused, match=r"After step 10 the run had consent to change data\.transform"
    ):
        audit(run, 5)


@process
@full
@pytest.mark.parametrize("name", ["format-1/run", "format-2/run", "format-4/run", "gpt-0.1/saved"])
def test_a_stored_run_passes_unless_it_was_made_elsewhere(tmp_path, name):
    folder, run = name.split("/")
    home = shutil.copytree(ROOT / "tests/fixtures" / folder, tmp_path / folder)
    try:
        assert audit(home / run, 0).passed
    except Refused as error:
        if "This is not what attempt 1 ran on" not in str(error):
            raise
        pytest.skip("The fixture was made with another processor or other libraries.")


@process
@full
def test_beside_a_live_run_that_prunes(processes, tmp_path, run_dir):
    config = write_config(tmp_path, mlp_config(tmp_path))
    endless = ["train.epochs=100000", "checkpoint.every_epochs=null", "checkpoint.every=1s"]
    live = processes.train(config, *endless).until(lambda: len(steps(run_dir)) > 1)
    verdict = audit(run_dir)
    assert verdict.passed
    assert verdict.from_step not in steps(run_dir)
    live.send(signal.SIGTERM).ends(75)
