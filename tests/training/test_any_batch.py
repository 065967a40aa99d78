"""The trainer's step on batches of any structure and any number of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.run.placing import place_own_rows
from jaxresume.training.program import Program
from tests.support.runs import bits

_RNG = np.random.default_rng(0)
X, Y = _RNG.normal(size=(2, 24, 3)).astype("float32")


def loss(model, batch, rngs):
    x, y, scale = (batch["x"], batch["y"], 2) if isinstance(batch, dict) else batch
    return jr.Loss(scale * (model(x) - y) ** 2, metrics={"scale": scale})


def program_on(devices, *overrides, loss=loss):
    config = {"run_dir": "r", "task": {"name": "t"}, "data": {"batch_size": 16}}
    sgd = ["train.steps=9", "optimizer.name=sgd", "optimizer.learning_rate=1"]
    task = jr.Task(lambda rngs: nnx.Linear(3, 3, rngs=rngs), loss)
    return Program(task, load(config, [*sgd, *overrides]), jax.devices()[:devices])


def step(program, batch):
    batch = place_own_rows(batch, program.batch_sharding).batch
    return program.train_step(9)(program.initial_state(), batch)


def assert_is_the_mean_over(rows, state, metrics):
    kernel = np.asarray(program_on(1).initial_state()["params"]["kernel"])
    error = X[rows] @ kernel - Y[rows]
    assert metrics["loss"] == pytest.approx(2 * np.mean(error**2), rel=1e-5)
    assert (metrics["loss_weight"], metrics["scale"]) == (error.size, 2)
    expected = kernel - 4 * X[rows].T @ error / error.size
    np.testing.assert_allclose(state["params"]["kernel"], expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "size"), [(7, "null"), (24, "null"), (3, 4), (10, 4)])
def test_any_number_of_rows_with_no_mask_gives_their_mean(rows, size):
    program = program_on(4, f"train.microbatch_size={size}")
    assert_is_the_mean_over(np.arange(rows), *step(program, (X[:rows], Y[:rows], 2)))


def test_a_mask_that_the_batch_brings_is_kept_when_it_is_padded():
    mask = np.arange(10) != 1
    batch = {"x": X[:10], "y": Y[:10], "example_mask": mask}
    program = program_on(4, "train.microbatch_size=4")
    assert_is_the_mean_over(np.flatnonzero(mask), *step(program, batch))


@pytest.mark.parametrize("rows", [3, pytest.param(12, marks=pytest.mark.full)])
def test_fixed_reduction_gives_the_same_bits_for_any_number_of_rows(rows):
    fixed = ("train.fixed_reduction=true", "train.microbatch_size=2")
    one, four = (step(program_on(count, *fixed), (X[:rows], Y[:rows], 2)) for count in (1, 4))
    assert bits(one) == bits(four)
    assert_is_the_mean_over(np.arange(rows), *four)


def test_leaves_of_different_lengths_train_in_one_pass_and_cannot_be_cut():
    def by_edge(model, graph, rngs):
        return jr.Loss(jnp.square(model(graph["nodes"]) - graph["y"])[graph["edges"]["to"]])

    graph = {"nodes": X[:8], "y": Y[:8], "edges": {"to": np.arange(5)}}
    assert step(program_on(4, loss=by_edge), graph)[1]["loss_weight"] == 15
    with pytest.raises(jr.Refused, match=r"8 rows, but edges/to has the shape \(5,\)"):
        step(program_on(4, "train.microbatch_size=4", loss=by_edge), graph)


def test_a_mean_in_place_of_values_is_refused_without_a_mask_too():
    program = program_on(1, loss=lambda model, x, rngs: jr.Loss(model(x).mean()))
    with pytest.raises(jr.Refused, match="not their mean"):
        step(program, X)
