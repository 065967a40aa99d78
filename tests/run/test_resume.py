"""Stop anywhere, go on, and get the same run."""

import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxresume as jr
from jaxresume.checkpoint import snapshot
from jaxresume.checkpoint.leaves import named
from tests.support.loops import loop, make_state, make_stream, step
from tests.support.runs import assert_same_run, bits, history, saved_state, saves, steps


@pytest.mark.parametrize("tail", ["pad", "drop", "carry"])
def test_a_stop_at_every_step_of_three_epochs_reads_the_baselines_records(tmp_path, tail):
    baseline = loop(tmp_path / "baseline", make_stream(tail=tail))
    seen = []
    for stop_at in range(1, baseline.step + 1):
        stream = make_stream(tail=tail, prefetch=stop_at % 4)
        attempt = loop(tmp_path / "run", stream, stop_at=stop_at)
        assert len(attempt.seen) == 1
        seen += attempt.seen
    assert seen == baseline.seen
    assert_same_run(tmp_path / "run", tmp_path / "baseline")


@pytest.mark.parametrize("shuffle", [True, False])
def test_epochs_after_a_resume_are_whole_and_newly_shuffled(run_dir, shuffle):
    loop(run_dir, make_stream(20, shuffle=shuffle), stop_at=3)
    seen = loop(run_dir, make_stream(20, shuffle=shuffle)).seen
    second, third = (list(itertools.chain(*seen[at : at + 5])) for at in (2, 7))
    assert sorted(second) == sorted(third) == list(range(20))
    assert (second != third) if shuffle else (second == third == list(range(20)))


@pytest.mark.parametrize("stop_at", [2, 3, 4])
def test_an_epochs_mean_loss_is_the_same_wherever_the_stop_fell(run_dir, stop_at):
    loop(run_dir, stop_at=stop_at)
    loop(run_dir)
    rows = history(run_dir)
    assert [row["step"] for row in rows if "epoch_loss" in row] == [3, 6, 9]
    for at in (0, 3, 6):
        mean = np.average([row["loss"] for row in rows[at : at + 3]], weights=[4, 4, 2])
        assert rows[at + 2]["epoch_loss"] == pytest.approx(mean, rel=1e-12)


def test_a_finished_run_is_restored_and_can_be_given_more_steps(tmp_path, run_dir):
    first = loop(run_dir, steps=4)
    again = loop(run_dir, steps=4)
    assert (again.seen, again.step, bits(again.state)) == ([], 4, bits(first.state))
    assert not (run_dir / "attempts/2").exists()
    loop(run_dir)
    loop(tmp_path / "baseline")
    assert_same_run(run_dir, tmp_path / "baseline")


def test_a_dataset_smaller_than_a_batch_trains(run_dir):
    assert loop(run_dir, make_stream(1)).seen == [[0], [0], [0]]


def test_an_empty_directory_starts_afresh(run_dir):
    (run_dir / "checkpoints").mkdir(parents=True)
    assert len(loop(run_dir).seen) == 9


def every_kind_of_leaf():
    weights = {"layers": {0: jnp.ones((2, 3), jnp.bfloat16), 10: jnp.arange(3, dtype=jnp.int8)}}
    return {
        "weights": weights,
        "adam": optax.adamw(1e-3).init({"w": jnp.ones(2)}),
        "module": nnx.BatchNorm(3, rngs=nnx.Rngs(0)),
        "typed_key": jax.random.split(jax.random.key(1), 2),
        "other_key": jax.random.key(2, impl="rbg"),
        "legacy_key": jax.random.PRNGKey(3),
        "weak": jnp.asarray(0.5),
        "empty": jnp.zeros((0, 4)),
        "nothing": None,
        "a/b": (jnp.array([True]), jnp.array([1 + 2j]), jnp.array([jnp.nan, -0.0])),
        "host": [np.arange(3) + 2**40, np.float32(1.5), np.zeros((2, 0)), 7, 0.1, True],
        "steps": 0,
    }


@pytest.mark.parametrize("as_function", [False, True])
def test_every_kind_of_leaf_comes_back_whole(run_dir, as_function):
    with jr.Run(run_dir, every_kind_of_leaf(), make_stream(), steps=1) as first:
        for _ in first:
            first.state["steps"] = jnp.float32(1)
            first.state["typed_key"] = jax.random.split(first.state["typed_key"][0])
            first.state["module"].mean[...] += 2
    fresh = every_kind_of_leaf if as_function else every_kind_of_leaf()
    with jr.Run(run_dir, fresh, make_stream(), steps=1) as second:
        assert bits(second.state) == bits(first.state)
        assert jax.tree.structure(second.state) == jax.tree.structure(first.state)
        for name, leaf in named(first.state).items():
            restored = named(second.state)[name]
            assert type(restored) is type(leaf), name
            assert getattr(restored, "weak_type", None) == getattr(leaf, "weak_type", None), name


def test_a_state_that_is_one_array_resumes(run_dir):
    for limit in (1, 3):
        with jr.Run(run_dir, jnp.zeros(2), make_stream(), steps=limit) as run:
            for _ in run:
                run.state = run.state + 1
    assert run.state.tolist() == [3, 3]


def test_an_optimizer_with_one_more_stateless_stage_still_restores(run_dir):
    for limit, stages in ((1, []), (2, [optax.identity()])):
        state = {
            "w": jnp.zeros(2),
            "o": optax.chain(optax.scale_by_adam(), *stages).init(jnp.ones(1)),
        }
        with jr.Run(run_dir, state, make_stream(), steps=limit) as run:
            for _ in run:
                run.state["w"] += 1
    assert run.state["w"].tolist() == [2, 2]


def test_a_resume_never_builds_the_state_and_holds_one_copy(run_dir):
    built = []

    def factory():
        state = {"w": jnp.zeros(4321), "count": jnp.int32(0)}
        built.append(not isinstance(state["w"] + 0, jax.core.Tracer))
        return state

    def copies(_):
        gc.collect()
        counted.append(sum(x.shape == (4321,) and x.committed for x in jax.live_arrays()))

    counted = []
    loop(run_dir, state=factory, steps=1, each=copies)
    loop(run_dir, state=factory, steps=2, each=copies)
    assert built == [True, False]
    assert counted[0] == counted[1] >= 1


@pytest.mark.parametrize("room_for_a_snapshot", [True, False])
def test_a_save_holds_its_own_step_though_the_state_is_donated(
    run_dir, monkeypatch, room_for_a_snapshot
):
    monkeypatch.setattr(snapshot, "fits", lambda _: room_for_a_snapshot)
    expected = {}

    def note(run):
        expected[run.step] = bits(jax.tree.map(jnp.copy, run.state))

    def large():
        return {**make_state(), "w": jnp.ones(2**19)}

    loop(run_dir, state=large, every_steps=2, every_epochs=None, keep_last=None, each=note)
    assert saves(run_dir) == steps(run_dir) == [2, 4, 6, 8, 9]
    for at in steps(run_dir):
        assert bits(saved_state(run_dir, at)) == expected[at]
        assert f'"epoch": {at // 3}, "offset": {at % 3 * 4}' in (
            (run_dir / f"checkpoints/{at}/data/data.json").read_text()
        )


@pytest.mark.parametrize("given", ["arrays", "function", "jitted function"])
def test_shardings_come_back_as_the_step_left_them(run_dir, given):
    mesh = Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("rows", "model"))
    split, whole = NamedSharding(mesh, P("model")), NamedSharding(mesh, P())
    placed = {"w": split, "count": whole, "late": whole}

    def make():
        return jax.device_put({**make_state(), "late": jnp.zeros(4)}, placed)

    for limit in (1, 2):
        state = {"arrays": make(), "function": make}.get(given, jax.jit(make, out_shardings=placed))
        with jr.Run(run_dir, state, make_stream(), steps=limit) as run:
            assert run.state["w"].sharding == split
            assert run.state["late"].sharding == (whole if limit == 1 else split)
            for batch in run:
                assert batch["id"].sharding == NamedSharding(mesh, P("rows"))
                late = jax.device_put(run.state.pop("late"), split)
                run.state = {**step(run.state, batch)[0], "late": late}
