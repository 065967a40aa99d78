"""Loops that keep or change their state in ways that a checkpoint could miss."""

import contextlib
import signal

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.checkpoint import snapshot
from tests.support.loops import loop, make_state, make_stream, step
from tests.support.runs import bits, history, saved_state, steps


def test_a_loop_that_works_on_its_own_copy_is_warned_and_then_refused(run_dir, caplog):
    def train(limit):
        state = make_state()
        with jr.Run(run_dir, make_state, make_stream(), steps=limit) as run:
            for batch in run:
                run.state = state = step(state, batch)[0]

    train(3)
    assert "a resume will be refused" in caplog.text
    with pytest.raises(jr.Refused, match="before it was ever read"):
        train(6)
    assert steps(run_dir) == [3]


class Model(nnx.Module):
    def __init__(self, tied=False):
        self.a = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        self.b = self.a if tied else nnx.Linear(1, 1, rngs=nnx.Rngs(1))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(2))
        self.temperature = 1.0


def model_and_optimizer():
    model = Model()
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@nnx.jit
def nnx_step(model, optimizer, batch):
    def loss(model):
        return model.b(model.dropout(model.a(batch["id"][:, None] * 1.0))).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def test_an_nnx_loop_that_updates_in_place_resumes_exactly(tmp_path, caplog):
    def train(name, limit):
        with jr.Run(tmp_path / name, model_and_optimizer, make_stream(), steps=limit) as run:
            model, optimizer = run.state
            for batch in run:
                nnx_step(model, optimizer, batch)
        return bits(run.state)

    assert train("run", 4) != train("run", 9) == train("baseline", 9)
    assert "static field" not in caplog.text


def test_tied_weights_are_refused_not_untied(run_dir):
    with pytest.raises(jr.Refused, match="a and b in the state are one Linear"):
        jr.Run(run_dir, Model(tied=True), make_stream()).__enter__()
    with jr.Run(run_dir, nnx.state(Model(tied=True)), make_stream()) as run:
        assert "b" not in run.state


def test_a_changed_static_field_is_warned_of(run_dir, caplog):
    with jr.Run(run_dir, Model(), make_stream(), steps=1) as run:
        for _ in run:
            run.state.a.bias[...] += 1
            run.state.temperature /= 2
    assert "A static field of run.state has changed" in caplog.text


@pytest.mark.parametrize("every_steps", [1, None])
@pytest.mark.parametrize("when", ["half-way", "at its end"])
def test_what_an_evaluation_does_to_the_state_happens_exactly_once(tmp_path, when, every_steps):
    def train(name, stop_at=None):
        def evaluate(state):
            stop = run.step == stop_at
            for number, _ in enumerate(run.batches(make_stream(epochs=1))):
                state["w"] = state["w"] / 2
                if stop and when == "half-way" and number == 0:
                    signal.raise_signal(signal.SIGTERM)
            if stop:
                signal.raise_signal(signal.SIGTERM)
            return {"loss": state["w"][0]}

        options = {"evaluate": evaluate, "eval_every_steps": 4, "every_steps": every_steps}
        run = jr.Run(tmp_path / name, make_state, make_stream(), **options)
        with contextlib.suppress(jr.Preempted), run:
            for batch in run:
                run.state, loss = step(run.state, batch)
                run.log(loss=loss)
        return bits(run.state), history(tmp_path / name)

    assert len(train("run", stop_at=4)[1]) == 4
    assert train("run") == train("run") == train("baseline")


def test_a_leaf_that_is_infinite_on_purpose_does_not_turn_keep_best_off(run_dir):
    def state():
        return {**make_state(), "w": jnp.zeros(4).at[3].set(-jnp.inf)}

    def evaluate(state):
        return {"loss": abs(state["count"] - 2)}

    loop(run_dir, state=state, evaluate=evaluate, eval_every_steps=1, keep_best=1, keep_last=1)
    assert steps(run_dir) == [2, 9]


def test_a_snapshot_reuses_the_last_ones_memory_and_each_save_is_its_own(run_dir, monkeypatch):
    monkeypatch.setattr(snapshot, "_WORTH_KEEPING_BYTES", 0)
    state, spare = make_state(), snapshot.copy(make_state())
    address = spare["w"].unsafe_buffer_pointer()
    assert snapshot.copy(state, spare)["w"].unsafe_buffer_pointer() == address
    seen = {}
    loop(
        run_dir, every_steps=1, keep_last=None, each=lambda r: seen.update({r.step: bits(r.state)})
    )
    assert {step: bits(saved_state(run_dir, step)) for step in range(1, 10)} == seen


def test_a_step_may_donate_its_batch(run_dir):
    keep = jax.jit(lambda batch: jax.tree.map(jnp.flip, batch), donate_argnums=0)
    with jr.Run(run_dir, keep({"example_mask": jnp.ones(4, bool)}), make_stream(), steps=5) as run:
        for batch in run:
            run.state = {**run.state, "example_mask": keep(batch)["example_mask"]}
            assert batch["example_mask"].is_deleted()
    assert run.state["example_mask"].all()


def test_a_function_may_make_a_python_int_beyond_32_bits(run_dir):
    def state():
        return {"n": jnp.zeros(()), "seed": 3141592653}

    for limit in (1, 2):
        with jr.Run(run_dir, state, make_stream(), steps=limit) as run:
            for _ in run:
                run.state = {**run.state, "n": run.state["n"] + 1}
    assert run.state == {"n": 2, "seed": 3141592653}
