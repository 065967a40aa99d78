import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.config.load import load
from jaxresume.config.schema import OptimizerConfig
from jaxresume.training import optimizer, step
from jaxresume.training.program import Program
from tests.support.runs import bits


class Passes(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self, rngs, *, norm=False):
        self.first, self.last = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 5, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs) if norm else None
        self.passes = Passes(jnp.int32(0))

    def __call__(self, x):
        self.passes[...] += 1
        hidden = self.first(x)
        self.hidden = nnx.Intermediate(hidden)
        return self.last(jnp.tanh(self.norm(hidden) if self.norm else hidden))


def squared_error(model, batch, rngs):
    output = model(batch["x"])
    metrics = {"bits": jnp.finfo(output.dtype).bits, "target": batch["y"]}
    return jr.Loss((output.astype("float32") - batch["y"]) ** 2, batch["weights"], metrics)


def make_batch(real=16):
    rng = np.random.default_rng(0)
    return {
        "x": rng.normal(size=(16, 3)).astype("float32"),
        "y": rng.normal(size=(16, 5)).astype("float32"),
        "weights": (rng.random((16, 5)) * (rng.random((16, 5)) < 0.6)).astype("float32"),
        "example_mask": np.arange(16) < real,
    }


def build(*overrides, model=Net, loss=squared_error, **task):
    config = {"run_dir": "r", "task": {"name": "t"}, "data": {"batch_size": 16}}
    program = Program(
        jr.Task(model, loss, **task), load(config, ["train.steps=9", *overrides]), jax.devices()
    )
    return program.initial_state(), program.train_step(9), program


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


SGD = ("optimizer.name=sgd", "optimizer.learning_rate=1")


@pytest.mark.parametrize("microbatch_size", [16, 8, 4])
def test_accumulation_equals_the_large_batch_under_masks(microbatch_size):
    state, train, program = build(*SGD, f"train.microbatch_size={microbatch_size}")
    batch = make_batch(real=9)

    def reference(model):
        errors = (model(batch["x"][:9]) - batch["y"][:9]) ** 2
        return jnp.average(errors, weights=batch["weights"][:9])

    loss, gradients = nnx.value_and_grad(reference)(program.model(state))
    expected = flat(state["params"]) - flat(gradients)
    state, metrics = train(state, batch)
    np.testing.assert_allclose(flat(state["params"]), expected, atol=1e-6)
    np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-6)


def test_a_microbatch_of_padding_alone_contributes_nothing():
    results = []
    for filler in (0, np.nan):
        state, train, _ = build("train.microbatch_size=4", model=functools.partial(Net, norm=True))
        batch = make_batch(real=8)
        batch["x"][8:] = filler
        results.append(train(state, batch))
    assert bits(results[0]) == bits(results[1])
    assert (results[0][0]["model_state"]["passes"], results[0][0]["updates"]) == (2, 1)


def test_the_state_is_donated():
    state, train, _ = build()
    train(state, make_batch())
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("poison", ["x", "y"])
def test_a_step_that_is_not_finite_changes_nothing_but_the_step(poison):
    state, train, _ = build("train.microbatch_size=8", model=functools.partial(Net, norm=True))
    state, metrics = train(state, make_batch())
    before, bad = bits(state), make_batch()
    bad[poison][12] = np.inf
    state, skipped = train(state, bad)
    assert [name for name, leaf in bits(state).items() if leaf != before[name]] == ["step"]
    assert (metrics["skipped"], skipped["skipped"]) == (False, True)


def test_an_update_that_would_overflow_the_weights_is_skipped():
    state, train, _ = build(optimizer=optax.chain(optax.scale(1e30), optax.scale(1e30)))
    state, metrics = train(state, make_batch())
    assert metrics["skipped"]
    assert np.isfinite(flat(state["params"])).all()


class Dropping(nnx.Module):
    def __init__(self, rngs, own):
        self.w = nnx.Param(jnp.ones(64))
        self.dropout = nnx.Dropout(0.5, rngs=rngs if own else None)


@pytest.mark.parametrize("own_rngs", [True, False])
def test_dropout_depends_on_seed_step_and_microbatch_alone(own_rngs):
    def loss(model, batch, rngs):
        kept = model.dropout(jnp.ones((len(batch["x"]), 64)), rngs=None if own_rngs else rngs)
        return jr.Loss(kept * model.w[...], batch["weights"])

    def masks(seed):
        model = functools.partial(Dropping, own=own_rngs)
        options = (*SGD, f"seed={seed}", "train.microbatch_size=8")
        _, train, program = build(*options, model=model, loss=loss)

        def mask(at, row):
            state = {**program.initial_state(), "step": jnp.int32(at)}
            assert state["model_state"] == {}
            batch = {**make_batch(), "weights": np.eye(16, dtype="float32")[row]}
            return tuple((train(state, batch)[0]["params"]["w"] == 1).tolist())

        return [mask(at, row) for at in (0, 1, 7) for row in (0, 8)]

    assert masks(0) == masks(0)
    assert len({*masks(0), *masks(1)}) == 12


def test_clipping_bounds_the_update():
    state, train, _ = build(*SGD, "optimizer.clip_norm=0.01")
    before = flat(state["params"])
    state, metrics = train(state, make_batch())
    assert metrics["gradient_norm"] > 0.1
    assert np.linalg.norm(flat(state["params"]) - before) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_low_precision_computes_in_16_bits_and_keeps_weights_and_targets_in_32(precision):
    full, train, _ = build(*SGD)
    full, exact = train(full, make_batch())
    state, train, _ = build(*SGD, f"train.precision={precision}")
    state, metrics = train(state, make_batch())
    assert (metrics["bits"], metrics["target"], metrics["skipped"]) == (16, exact["target"], False)
    assert flat(state["params"]).dtype == np.float32
    np.testing.assert_allclose(flat(state["params"]), flat(full["params"]), atol=0.02)


def test_the_loss_scale_halves_on_overflow_and_grows_back(monkeypatch):
    monkeypatch.setattr(step, "_STEPS_UNTIL_GROWTH", 2)
    state, train, _ = build("train.precision=float16")
    steep, scales = {**make_batch(), "y": make_batch()["y"] * 1e4}, []
    for batch in [steep, steep, make_batch(), make_batch()]:
        state, _ = train(state, batch)
        scales.append(float(state["loss_scale"]["scale"]))
    assert (scales, state["updates"]) == ([2**14, 2**13, 2**13, 2**14], 2)


def test_schedules():
    def rates(**options):
        config = OptimizerConfig(learning_rate=1, warmup_steps=2, **options)
        return optimizer.schedule(config, last_step=6)(jnp.arange(8)).tolist()

    assert rates() == [0.5, 1, 1, 1, 1, 1, 1, 1]
    assert rates(schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    cosine = rates(schedule="cosine", final_learning_rate=0.2, decay_steps=5)
    assert cosine == pytest.approx([0.5, 1, 1, 0.8, 0.4, 0.2, 0.2, 0.2])


@pytest.mark.parametrize("name", ["adam", "lion", "adafactor", "rmsprop", "muon"])
def test_optax_optimizers_by_name_lower_the_loss(name):
    state, train, _ = build(f"optimizer.name={name}", "optimizer.learning_rate=0.01")
    losses = []
    for _ in range(8):
        state, metrics = train(state, make_batch())
        losses.append(metrics["loss"].item())
    assert losses[-1] < losses[0]


def test_weight_decay_can_spare_vectors():
    config = OptimizerConfig(weight_decay=0.5, decay_only_matrices=True)
    adamw, params = optimizer.build(config, lambda _: 1.0), [jnp.ones((1, 1)), jnp.ones(1)]
    changes, _ = adamw.update(jax.tree.map(jnp.zeros_like, params), adamw.init(params), params)
    assert flat(changes).tolist() == [-0.5, 0]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch, _: model(batch["x"]).mean(), "Return jr.Loss"),
        (lambda model, batch, _: jr.Loss(model(batch["x"]).mean()), "not their mean"),
        (lambda model, batch, _: jr.Loss(model(batch["x"]), jnp.ones(5)), "its weights"),
    ],
)
def test_a_loss_of_the_wrong_shape_is_explained(loss, message):
    state, train, _ = build(loss=loss)
    with pytest.raises(jr.Refused, match=message):
        train(state, make_batch())


@pytest.mark.parametrize("computes_as_it_is_built", [False, True])
def test_a_model_may_hold_plain_arrays(computes_as_it_is_built):
    class WithTable(Net):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.table = jnp.arange(5.0) + jax.random.normal(rngs(), (5,))
            self.rate = float(jnp.linspace(0, 1, 3)[1]) if computes_as_it_is_built else 0.5

        def __call__(self, x):
            return super().__call__(x) + self.table * self.rate

    state, train, program = build(model=WithTable)
    table = np.array(program.model(state).table)
    state, metrics = train(state, make_batch())
    assert (state["updates"], metrics["skipped"]) == (1, False)
    np.testing.assert_array_equal(state["model_state"]["table"], table)
