"""A list of NNX layers is stored with numbered children and a named one, which JAX cannot sort."""

import jax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxresume as jr
from jaxresume.tools.export import export
from tests.support.loops import make_stream
from tests.support.runs import bits


@pytest.fixture(params=[[], [nnx.relu]], ids=["only layers", "a function between them"])
def model(request, run_dir):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), *request.param, nnx.Linear(3, 1, rngs=rngs))
    with jr.Run(run_dir, model, make_stream(), steps=1) as run:
        for _ in run:
            run.state = jax.tree.map(lambda x: x + 1, run.state)
    return run.state


def test_restore_gives_a_tree_that_jax_takes(model, run_dir):
    restored = jr.restore(run_dir)
    assert bits(restored) == bits(model) != {}
    assert restored["layers"][0]["kernel"]["value"].shape == (2, 3)


def test_stock_orbax_reads_the_export(model, run_dir, tmp_path):
    export(run_dir, tmp_path / "exported")
    assert bits(ocp.StandardCheckpointer().restore(tmp_path / "exported")) == bits(model)
    assert bits(jr.restore(tmp_path / "exported", like=model)) == bits(model)
