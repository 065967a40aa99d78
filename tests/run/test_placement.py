"""Each leaf comes back where it was passed: its devices, its kind of memory and its layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils
from jax.experimental.layout import Format, Layout
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import jaxresume as jr
from jaxresume.checkpoint import digest
from jaxresume.checkpoint.leaves import is_key, layout_of, named
from tests.support.loops import make_stream
from tests.support.runs import bits, history

MESH = Mesh(jax.devices(), ("data",))


def train(directory, state, step, limit):
    """The state that the block began with, as `places` sees it, and the last one's bits."""
    with jr.Run(directory, state, make_stream(), steps=limit, every_epochs=None) as run:
        first = places(run.state)
        for batch in run:
            run.state = step(run.state, batch)
    return first, bits(run.state)


def places(state):
    return {
        name: (
            x.sharding.devices_indices_map(x.shape),
            x.sharding.memory_kind,
            layout_of(x),
            jax.typeof(x),
        )
        for name, x in named(state).items()
    }


def assert_resumes(folder, make, step, given="arrays"):
    def state():
        return make() if given == "arrays" else make

    assert (baseline := train(folder / "baseline", state(), step, 3))[0]
    for limit in (1, 2, 3):
        first, last = train(folder / "run", state(), step, limit)
        assert first == baseline[0]
    assert last == baseline[1]
    assert history(folder / "run") == history(folder / "baseline")


def step_in_place(state, batch):
    """It computes with NumPy, and puts each leaf back where it was."""

    def advance(leaf):
        if is_key(leaf):
            words = advance(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(words, dtype=leaf.dtype)
        values = np.asarray(leaf) + np.asarray(batch["id"]).sum().astype(leaf.dtype)
        return leaf if leaf.weak_type else jax.device_put(values, leaf.format)

    with jax.set_mesh(None):
        return jax.tree.map(advance, state)


@pytest.fixture(autouse=True)
def _small_leaves_are_hashed_as_large_ones_are(monkeypatch):
    monkeypatch.setattr(digest, "_SMALL", 20)


@pytest.mark.parametrize(
    ("kind", "given"),
    [("pinned_host", "arrays"), ("unpinned_host", "arrays"), ("pinned_host", "function")],
)
def test_leaves_in_host_memory_stay_there(tmp_path, caplog, kind, given):
    whole, split = (NamedSharding(MESH, spec, memory_kind=kind) for spec in (P(), P("data")))

    def make():
        values = jnp.arange(24.0).reshape(4, 6)
        offloaded = {"whole": values, "weak": jnp.asarray(0.5), "key": jax.random.key(0)}
        return {
            **jax.device_put({**offloaded, "empty": jnp.zeros(0)}, whole),
            "split": jax.device_put(values, split),
            "on the device": values,
        }

    assert_resumes(tmp_path, make, step_in_place, given)
    assert "memory" not in caplog.text


def test_a_step_that_offloads_its_results_resumes(tmp_path):
    specs = {"whole": P(), "split": P("data")}
    places = {name: NamedSharding(MESH, x, memory_kind="pinned_host") for name, x in specs.items()}
    make = jax.jit(lambda: dict.fromkeys(specs, jnp.arange(24.0)), out_shardings=places)

    @jax.jit(out_shardings=places, donate_argnums=0)
    def step(state, batch):
        state = jax.device_put(state, jax.memory.Space.Device)
        return jax.tree.map(lambda x: jnp.sin(x + batch["id"].sum()), state)

    assert_resumes(tmp_path, make, step, "function")


def test_a_function_may_return_arrays_that_were_placed_before(tmp_path):
    placed = jax.device_put(jnp.ones(4), NamedSharding(MESH, P(), memory_kind="pinned_host"))
    assert_resumes(tmp_path, lambda: {"w": placed}, step_in_place, "function")


def test_host_memory_that_a_trace_cannot_see_is_warned_of(run_dir, caplog):
    pinned = NamedSharding(MESH, P(), memory_kind="pinned_host")
    with jr.Run(run_dir, lambda: {"w": jnp.zeros(4, device=pinned)}, make_stream()):
        assert "puts w in host memory in a way that JAX does not trace" in caplog.text


@pytest.mark.parametrize("given", ["arrays", "function"])
@pytest.mark.parametrize("count", [2, 4])
def test_a_state_that_is_replicated_for_pmap_resumes(tmp_path, given, count):
    devices = jax.devices()[:count]

    def make():
        return jax_utils.replicate({"w": jnp.linspace(0, 1, 6), "count": 0}, devices)

    def update(state, ids):
        w = jnp.sin(state["w"] + jax.lax.pmean(ids.sum() * 1.0, "batch"))
        return {"w": w, "count": state["count"] + 1}

    update = jax.pmap(update, "batch", devices=devices, donate_argnums=0)

    def step(state, batch):
        return update(state, batch["id"].reshape(count, -1))

    assert_resumes(tmp_path, make, step, given)


@pytest.mark.parametrize("given", ["arrays", "device_put", "device=", "out_shardings"])
def test_a_state_on_one_chosen_device_stays_there(tmp_path, given):
    device = jax.devices()[2]
    make = {
        "device=": lambda: jnp.ones(3, device=device),
        "out_shardings": jax.jit(
            lambda: jnp.ones(3), out_shardings=make_single_device_sharding(device)
        ),
    }.get(given, lambda: jax.device_put(jnp.ones(3), device))
    assert_resumes(tmp_path, make, lambda w, batch: jnp.sin(w + batch["id"].sum()), given)


@pytest.mark.parametrize("given", ["arrays", "function"])
def test_a_state_on_a_mesh_with_explicit_axes_resumes(tmp_path, given):
    def make():
        return {
            "split": jnp.ones((4, 6), out_sharding=P("data", "model")),
            "whole": jnp.ones(30),
            "keys": jax.reshard(jax.random.split(jax.random.key(0)), P("model")),
        }

    @jax.jit(donate_argnums=0)
    def step(state, batch):
        moved = {name: jnp.sin(state[name] + batch["id"].sum()) for name in ("split", "whole")}
        return {**moved, "keys": jax.vmap(jax.random.fold_in, (0, None))(state["keys"], 1)}

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        assert_resumes(tmp_path, make, step, given)


def test_a_leaf_on_one_device_resumes_while_a_mesh_is_set(tmp_path):
    def make():
        aside = jax.device_put({"a": np.ones(1, "f4"), "weak": 0.5}, jax.devices()[1])
        return {**aside, "w": jnp.ones(4)}

    with jax.set_mesh(MESH):
        assert_resumes(tmp_path, make, step_in_place)


@pytest.mark.parametrize("given", ["arrays", "function"])
def test_a_layout_of_ones_own_comes_back(tmp_path, caplog, given):
    transposed = Format(Layout((1, 0)), NamedSharding(MESH, P("data")))
    start = jax.jit(lambda: jnp.arange(48.0).reshape(8, 6), out_shardings=transposed)
    step = jax.jit(
        lambda w, batch: jnp.sin(w + batch["id"].sum()),
        in_shardings=(transposed, None),
        out_shardings=transposed,
    )
    assert_resumes(tmp_path, lambda: start(), step, given)
    assert "layout" not in caplog.text
    train(tmp_path / "dropped", start(), lambda w, _: w + 1, 1)
    assert "to another memory kind or layout" in caplog.text


def own_key_impl():
    parts = ("key_shape", "seed", "split", "random_bits", "fold_in")
    return define_prng_impl(**{part: getattr(threefry_prng_impl, part) for part in parts})


@pytest.mark.parametrize(
    ("impl", "shape", "given"),
    [
        ("threefry2x32", (), "arrays"),
        ("rbg", (2, 3), "function"),
        ("unsafe_rbg", (1,), "arrays"),
        (own_key_impl(), (2,), "arrays"),
    ],
    ids=["threefry", "rbg", "unsafe_rbg", "own"],
)
def test_a_state_of_typed_keys_runs_with_nothing_logged(tmp_path, impl, shape, given):
    def make():
        key = jax.random.key(0, impl=impl)
        return {"key": jax.random.split(key, shape), "none": jax.random.split(jax.random.key(0), 0)}

    assert_resumes(tmp_path, make, step_in_place, given)
    assert jr.restore(tmp_path / "run", like=make())["key"].dtype == make()["key"].dtype


def test_a_key_cannot_be_logged(run_dir):
    with jr.Run(run_dir, jnp.ones(1), make_stream()) as run:
        next(iter(run))
        with pytest.raises(jr.Refused, match="only single numbers"):
            run.log(key=jax.random.key(0))
