"""A task whose data is a pipeline."""

import contextlib
import dataclasses

import grain
import jax
import numpy as np
import pytest

import jaxresume as jr
from jaxresume.job import prepare
from jaxresume.run.datasets.pipeline import PipelineDataset
from jaxresume.tools.drill.drill import drill
from jaxresume.tools.plan.abstract import abstract_step
from tests.support import pipelines
from tests.support.configs import train_until, write_blobs, write_config
from tests.support.pipelines import task_config
from tests.support.runs import assert_same_run, history

full = pytest.mark.full


@full
@pytest.mark.parametrize("kind", ["grain", "map", "tuples"])
def test_a_stopped_run_ends_as_one_that_never_stopped(kind, tmp_path):
    whole, run = (task_config(tmp_path / name, kind=kind) for name in ("whole", "run"))
    result = jr.train(whole)
    assert result.step == len(list(pipelines.make_task(kind).train))
    assert "eval" in history(tmp_path / "whole")[-1]
    train_until(3, run)
    with pytest.raises(jr.Refused, match="seed: 0 -> 1"):
        jr.train(run, ["seed=1"], allow_change=["seed"])
    blobs = write_blobs(tmp_path / "train.npz", 40)
    with pytest.raises(jr.Refused, match="was a pipeline of your own and is now a Stream"):
        jr.train(run, [f"data.train={blobs}"])
    jr.train(run)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.epochs=2"], "a pipeline is read once"),
        (["optimizer.schedule=cosine"], r"Set train\.steps or optimizer\.decay_steps"),
    ],
)
def test_what_needs_epochs_or_a_length_is_refused(overrides, message, run_dir):
    with pytest.raises(jr.Refused, match=message):
        prepare(task_config(run_dir), overrides)


def test_plan_takes_the_shapes_from_the_first_batch(run_dir):
    job = prepare(task_config(run_dir, rows=4), [])
    batch = abstract_step(job.task, job.config, jax.devices()).batch
    assert {key: leaf.shape for key, leaf in batch.items()} == {"x": (8, 6), "y": (8,)}


def with_task(monkeypatch, **changes):
    task = dataclasses.replace(pipelines.make_task(), **changes)
    monkeypatch.setattr(pipelines, "make_task", lambda: task)


def test_a_transform_or_a_key_that_cannot_apply_is_not_ignored(run_dir, monkeypatch, caplog):
    prepare(task_config(run_dir), [f"data.train={write_blobs(run_dir.parent / 'train.npz', 8)}"])
    assert "own pipeline is not used" in caplog.text
    prepare(task_config(run_dir), ["data.shuffle=false"])
    assert "data.shuffle has no effect" in caplog.text
    with_task(monkeypatch, transform=lambda record, _: record)
    with pytest.raises(jr.Refused, match="transform works on records"):
        prepare(task_config(run_dir), [])


@pytest.mark.parametrize(
    ("finish", "is_endless"),
    [
        (lambda ds: ds.repeat().batch(8), True),
        (lambda ds: ds.repeat().to_iter_dataset().filter(bool).batch(8), True),
        (lambda ds: grain.experimental.RepeatIterDataset(ds.to_iter_dataset()).batch(8), True),
        (lambda ds: jr.Epochs(lambda _: ds.batch(8)), True),
        (lambda ds: jr.Epochs(lambda _: ds.batch(8), 2), False),
        (lambda ds: ds.repeat()[:99].to_iter_dataset().batch(8), False),
        (lambda ds: grain.experimental.LimitIterDataset(ds.repeat().to_iter_dataset(), 3), False),
    ],
)
def test_an_evaluation_that_cannot_end_is_refused(finish, is_endless, run_dir, monkeypatch):
    with_task(monkeypatch, eval=finish(grain.MapDataset.range(40)))
    with pytest.raises(jr.Refused, match="without end") if is_endless else contextlib.nullcontext():
        prepare(task_config(run_dir), [])


def test_records_in_place_of_batches_are_not_blamed_on_the_loss(run_dir, monkeypatch):
    records = grain.MapDataset.source([{"x": np.zeros(6, "float32"), "y": 1}] * 9)
    with_task(monkeypatch, train=records.to_iter_dataset(), eval=None)
    with pytest.raises(jr.Refused, match=r"y is a single number.*forget \.batch\(n\)"):
        jr.train(task_config(run_dir))


@pytest.mark.parametrize(
    ("finish", "is_pipeline", "warns"),
    [
        (lambda ds: ds, False, False),
        (lambda ds: ds.batch(8).map(dict), True, False),
        (lambda ds: ds.batch(5).repeat(), True, False),
        (lambda ds: ds.repeat().batch(5), True, False),
        (lambda ds: ds.batch(5), False, True),
        (lambda ds: grain.MapDataset.source(list(ds.batch(8))), False, True),
    ],
)
def test_a_map_dataset_holds_records_unless_it_was_batched(
    finish, is_pipeline, warns, run_dir, monkeypatch, caplog
):
    records = grain.MapDataset.range(40).map(lambda _: {"x": np.zeros(6, "float32")})
    with_task(monkeypatch, train=finish(records))
    assert isinstance(prepare(task_config(run_dir), []).task.train, PipelineDataset) == is_pipeline
    assert ("to_iter_dataset" in caplog.text) == warns


@full
@pytest.mark.process
@pytest.mark.parametrize(
    ("task", "fault"),
    [
        ({"size": 88}, None),
        ({"kind": "unseeded"}, "other batches at each launch"),
        ({"kind": "forgetful"}, "does not resume exactly"),
    ],
)
def test_the_drill_passes_a_sound_pipeline_and_names_the_others(task, fault, tmp_path):
    verdict = drill(task_config(tmp_path / "run", **task), scratch=tmp_path)
    assert verdict.passed == (fault is None), verdict
    if not fault:
        assert verdict.batches == verdict.steps == len(list(pipelines.make_task(**task).train))
    else:
        assert verdict.cause == "data"
        assert fault in verdict.detail


@full
@pytest.mark.process
def test_two_hosts_are_killed_and_go_on_but_one_host_is_refused(processes, loopback_only, tmp_path):
    from tests.support import hosts

    config = write_config(tmp_path, task_config(tmp_path / "run", rows=4))

    def start(*overrides, **options):
        return hosts.start(processes, loopback_only, 2, config, *overrides, **options)

    start(f"run_dir={tmp_path / 'whole'}").ends(0)
    start(each={1: {"faults": [["step", 2, "SIGTERM"]]}}).ends(75)
    start(faults=[["step", 10, "SIGKILL"]]).ends(-9, 75)
    assert (
        "number of hosts was 2 and is now 1"
        in processes.train(config, "data.batch_size=4").ends(2).err
    )
    start().ends(0)
    assert_same_run(tmp_path / "run", tmp_path / "whole")
