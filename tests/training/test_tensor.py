"""`mesh.tensor`, on models of a user's own that name their axes."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.checkpoint.leaves import named
from jaxresume.tasks import classifier
from jaxresume.training import axes
from tests.support.configs import mlp_config, train_until
from tests.support.runs import assert_same_run, history
from tests.training.test_reduction import perceptron, program_on


class Net(nnx.Module):
    def __init__(self, rngs):
        init = nnx.initializers.lecun_normal()
        up, down = (nnx.with_partitioning(init, x) for x in (("embed", "mlp"), ("mlp", "embed")))
        self.up = nnx.Linear(6, 32, kernel_init=up, rngs=rngs)
        self.down = nnx.Linear(32, 4, kernel_init=down, rngs=rngs)

    def __call__(self, x, rngs=None):
        return self.down(jr.constrain(jax.nn.gelu(self.up(x)), "batch", "mlp"))


def make_task():
    return jr.Task(Net, classifier.loss)


def specs(program):
    return {name: tuple(x.sharding.spec) for name, x in named(program.abstract_state).items()}


def test_named_axes_are_cut_in_the_weights_their_moments_and_their_average():
    found = specs(program_on(4, make_task(), "mesh={fsdp: 2, tensor: 2}", "train.ema_decay=0.9"))
    for part in ("params", "ema", "optimizer/0/mu", "optimizer/0/nu"):
        assert found[f"{part}/up/kernel"] == ("fsdp", "tensor")
        assert found[f"{part}/down/kernel"] == ("tensor", "fsdp")
        assert found[f"{part}/up/bias"] == ("fsdp",)


def test_a_linen_module_names_its_axes_in_linens_way():
    class Module(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "mlp"))
            hidden = nn.Dense(32, kernel_init=init)(x)
            return nn.Dense(4)(hidden)

    task = jr.Task(jr.linen(Module(), np.zeros((1, 6), "float32")), classifier.loss)
    found = specs(program_on(4, task, "mesh.tensor=2"))
    cut = [name for name, spec in found.items() if spec == (None, "tensor")]
    assert len(cut) == 3
    assert all("Dense_0/kernel" in name for name in cut)


def test_stacked_layers_are_never_cut():
    class Stack(nnx.Module):
        def __init__(self, rngs):
            init = nnx.with_partitioning(nnx.initializers.ones, ("layers", "embed"))
            self.scale = nnx.Param(init(rngs.params(), (32, 8)))

    found = specs(program_on(4, jr.Task(Stack, classifier.loss), "mesh.fsdp=4"))
    assert found["params/scale"] == (None, "fsdp")


@pytest.mark.parametrize(
    ("task", "override", "message"),
    [
        (perceptron, "mesh.tensor=2", "would cut none of this model's weights.*with_partitioning"),
        (make_task, "mesh.tensor=3", "mesh.data -1, mesh.fsdp 1 and mesh.tensor 3 do not fit"),
    ],
)
def test_a_mesh_that_cannot_be_used_is_refused(task, override, message):
    with pytest.raises(jr.Refused, match=message):
        program_on(4, task(), override)


def test_constrain_needs_a_name_for_each_axis_and_no_mesh():
    array = jax.numpy.ones((2, 3))
    assert jr.constrain(array, "batch", "mlp") is array
    with pytest.raises(jr.Refused, match=r"a name for each axis of \(2, 3\)"):
        jr.constrain(array, "batch")


@pytest.mark.parametrize(("key_heads", "parts"), [(2, (2, 2, 1)), (1, (2, 4, 1))])
def test_a_name_is_cut_in_every_argument_or_in_none(key_heads, parts):
    seen = []

    def kernel(query, key, nothing):
        seen.append((*query.shape, key.shape[1]))
        return query

    names = ("batch", "heads")
    query = jax.numpy.arange(16.0).reshape(4, 4)
    with axes.on(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1, 2)), (*axes.BATCH, "tensor"))):
        run = jax.jit(axes.per_device(kernel, [names] * 3, names))
        np.testing.assert_array_equal(run(query, query[:, :key_heads], None), query)
    assert seen == [parts]


def test_a_run_resumes_on_its_mesh_bit_for_bit_and_on_any_other_closely(tmp_path):
    config = {**mlp_config(tmp_path), "task": {"name": f"{__name__}:make_task"}}
    tensor = "mesh={data: 1, fsdp: 2, tensor: 2}"
    baseline, moved = (f"run_dir={tmp_path / name}" for name in ("baseline", "moved"))
    jr.train(config, [tensor, baseline])
    train_until(9, config, tensor)
    jr.train(config, [tensor])
    assert_same_run(tmp_path / "run", tmp_path / "baseline")

    train_until(5, config, moved, tensor)
    train_until(12, config, moved, "mesh.data=4")
    state = jr.train(config, [moved, "mesh.tensor=-1"]).state
    assert state["params"]["up"]["kernel"].addressable_shards[0].data.shape == (6, 8)
    losses = [[row["loss"] for row in history(tmp_path / name)] for name in ("moved", "baseline")]
    np.testing.assert_allclose(*losses, rtol=1e-4)
