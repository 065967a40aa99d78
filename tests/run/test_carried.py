"""Leaves that are not data come from the state that is passed, and are never lost in silence."""

import dataclasses
import functools
import random
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxresume as jr
from jaxresume.run import carried
from tests.support.loops import make_stream
from tests.support.runs import assert_same_run, bits, steps

ADAM = optax.adam(0.1)


def make(seed=0):
    model = eqx.nn.MLP(1, 1, 4, 1, key=jax.random.key(seed))
    return {
        "model": model,
        "average": model,
        "dropout": eqx.nn.Dropout(0.1),
        "adam": ADAM.init(eqx.filter(model, eqx.is_array)),
        "name": "small",
    }


@eqx.filter_jit
def step(state, batch):
    def loss(model):
        return jnp.mean(jax.vmap(model)(batch["id"][:, None] * 1.0) ** 2)

    updates, adam = ADAM.update(eqx.filter_grad(loss)(state["model"]), state["adam"])
    return {**state, "model": eqx.apply_updates(state["model"], updates), "adam": adam}


def train(directory, state, limit, step=step, **options):
    with jr.Run(directory, state, make_stream(), steps=limit, every_epochs=None, **options) as run:
        for batch in run:
            run.state = step(run.state, batch)
    return run.state


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("equinox") / "run"
    return directory, train(directory, make(), 4)


@pytest.mark.parametrize("given", ["arrays", "function", "filter_jit"])
def test_an_equinox_model_resumes_exactly(run_dir, baseline, given):
    train(run_dir, make(), 2)
    state = train(
        run_dir, {"function": make, "filter_jit": eqx.filter_jit(make)}.get(given, make(1)), 4
    )
    assert_same_run(run_dir, baseline[0])
    assert (state["model"].activation, state["name"]) == (jax.nn.relu, "small")


@pytest.mark.parametrize("only", [None, ["model"]])
def test_init_from_takes_the_arrays_and_keeps_the_functions(run_dir, baseline, only):
    with jr.Run(run_dir, make(1), make_stream(), init_from=baseline[0], init_only=only) as run:
        assert bits(run.state["model"]) == bits(baseline[1]["model"])
        assert run.state["model"].activation is jax.nn.relu


def test_a_leaf_that_init_from_changes_is_refused(run_dir):
    with pytest.raises(jr.Refused, match="'name' has changed in init_from"):
        train(run_dir, make(), 1, init_from=lambda state: {**state, "name": "large"})
    assert not run_dir.exists()


@dataclasses.dataclass
class Box:
    content: object

    def read(self):
        return self.content


def scaled(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("make_leaf", "change"),
    [
        (lambda: "warm-up", lambda _: "decay"),
        (lambda: jax.nn.relu, lambda _: jax.nn.gelu),
        (lambda: scaled(1.0), lambda _: scaled(0.5)),
        (lambda: Box([1]), lambda box: box.content.append(2) or box),
        (lambda: {1}, lambda seen: seen.add(2) or seen),
        (lambda: random.Random(0), lambda generator: generator.random() and generator),
        (lambda: 1j, lambda number: number * 2),
    ],
    ids=["string", "function", "closure", "object", "set", "generator", "complex"],
)
def test_a_leaf_that_changes_is_refused_at_the_save(run_dir, make_leaf, change):
    def changing(state, _):
        return {"w": state["w"] + 1, "other": change(state["other"])}

    with pytest.raises(jr.Refused, match="'other' has changed since the block began"):
        train(run_dir, {"w": np.ones(1), "other": make_leaf()}, 1, changing)
    assert steps(run_dir) == []


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (Box({"w": jnp.ones(2)}), "holds an array"),
        (Box(np.ones(2)).read, "holds an array"),
        (scaled(jnp.ones(2)), "holds an array"),
        (jax.jit(scaled(jnp.ones(2))), "holds an array"),
        (functools.partial(jnp.dot, b=np.ones(2)), "holds an array"),
        (np.random.default_rng(0), "holds an array"),
        (jax.new_ref(jnp.ones(2)), "holds an array"),
        (threading.Lock(), "a change in it could not be noticed"),
        (np.array(["a"]), "Arrays must hold numbers"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_leaf_that_hides_state_is_refused_before_the_first_step(run_dir, leaf, message):
    with pytest.raises(jr.Refused, match=f"'other' is a .*{message}"):
        train(run_dir, {"w": jnp.ones(1), "other": leaf}, 1)
    assert not run_dir.exists()


def test_leaves_that_are_made_anew_with_the_same_content_have_not_changed():
    def leaves():
        loop = Box(None)
        loop.content = [loop, float("nan")]
        functions = [jax.nn.gelu, jax.nn.silu, jnp.tanh, jnp.add, np.tanh, len, jax.jit(scaled(2))]
        partial = functools.partial(jax.nn.leaky_relu, negative_slope=0.1)
        optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 1, 5, 9))
        initializer = jax.nn.initializers.lecun_normal()
        constants = [jnp.float32, np.dtype("f4"), b"a", jax.P("a"), jax.lax.Precision.HIGH, ...]
        return [loop, functions, partial, optimizer, initializer, constants, object(), range(3)]

    carried.require_unchanged(carried.describe(leaves()), leaves(), "")


def test_restore_takes_them_from_like(baseline):
    state = jr.restore(baseline[0], like=make(1))
    assert bits(state) == bits(baseline[1])
    assert (state["model"].activation, state["name"]) == (jax.nn.relu, "small")
    assert jr.restore(baseline[0])["model"]["activation"] is None
