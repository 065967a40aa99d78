"""The whole trainer on batches that are tuples, and whose length and rows change."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.tasks.find import find_family
from jaxresume.tools.drill.drill import drill
from jaxresume.tools.history import history
from jaxresume.tools.plan import abstract
from tests.support import hosts
from tests.support.configs import train_until, write_config
from tests.support.runs import assert_same_run


def config(folder, run="run"):
    return {
        "run_dir": str(folder / run),
        "task": {"name": "tests.support.trees:make_task"},
        "data": {"batch_size": 8},
        "train": {"epochs": 2, "microbatch_size": 4, "hang_timeout": "60s"},
        "optimizer": {"name": "sgd", "learning_rate": 0.1},
    }


@pytest.mark.full
def test_it_trains_evaluates_and_resumes(tmp_path):
    jr.train(config(tmp_path, "whole"))
    train_until(1, config(tmp_path))
    jr.train(config(tmp_path))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    rows = list(history(tmp_path / "run"))
    assert [row["examples"] for row in rows] == [8, 16, 22, 30, 38, 44]
    assert rows[5]["eval"]["loss"] < rows[2]["eval"]["loss"]


def test_plan_takes_the_shapes_of_a_collated_batch(tmp_path):
    loaded = load(config(tmp_path))
    task, _ = abstract.offline_task(loaded, find_family(loaded.task.name))
    step = abstract.abstract_step(task, loaded, jax.devices())
    assert jax.tree.map(np.shape, step.batch) == ((8, 11), {"next": (8, 11)})
    step.function.lower(step.state, step.batch)


@pytest.mark.full
@pytest.mark.process
def test_the_drill_passes(tmp_path):
    assert drill(config(tmp_path), scratch=tmp_path, devices=[4, 2]).passed


@pytest.mark.full
@pytest.mark.process
def test_two_hosts_end_on_the_bits_of_one(tmp_path, processes, loopback_only):
    fixed = ["train.fixed_reduction=true", "train.microbatch_size=1", "data.readers=2"]
    path = write_config(tmp_path, config(tmp_path))
    hosts.start(processes, loopback_only, 2, path, *fixed, devices=2).ends(0)
    processes.train(path, *fixed, f"run_dir={tmp_path}/one", devices=1).ends(0)
    assert list(history(tmp_path / "run")) == list(history(tmp_path / "one"))


@pytest.mark.full
@pytest.mark.process
def test_records_whose_shape_differs_only_between_hosts_end_both(
    tmp_path, processes, loopback_only
):
    uneven = ["task.name=tests.test_trees_in_the_trainer:uneven_task", "data.shuffle=false"]
    path = write_config(tmp_path, config(tmp_path))
    started = hosts.start(processes, loopback_only, 2, path, *uneven).ends(1, 2, 75)
    assert any("item 0 has the shape (3, 2) in record 20" in host.err for host in started)


def uneven_task():
    records = [(np.ones((2 + (number >= 20), 2), "float32"),) for number in range(24)]
    return jr.Task(
        lambda rngs: nnx.Linear(2, 1, rngs=rngs), lambda model, x, _: jr.Loss(model(*x)), records
    )
