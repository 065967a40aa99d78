import dataclasses
import inspect

import pytest

import jaxresume as jr
from tests.docs import markdown
from tests.support.configs import mlp_config, write_config
from tests.support.runs import history, steps

PAGE = "docs/reference/library.md"

pytestmark = [pytest.mark.process, pytest.mark.full]

NNX = """
import optax
from flax import nnx

model = nnx.Linear(8, 1, rngs=nnx.Rngs(0))
state = (model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param))

@nnx.jit
def nnx_step(model, optimizer, batch):
    def loss_of(model):
        return jnp.mean((model(batch["x"])[:, 0] - batch["y"]) ** 2)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss
"""
NNX_LOOP = """
with jr.Run("runs/nnx", state, stream, steps=4, train_step=train_step) as run:
    for batch in run:
        run.log(loss=train_step(run.state, batch))
"""
FINE_TUNE = """
import optax

pretrained, adapters, optimizer = jnp.ones((8, 20_000)), jnp.zeros(8), optax.adam(0.1)

@jax.jit
def train_step(state, batch):
    def loss_of(adapters):
        return jnp.mean((batch["x"] @ (state["base"][:, 0] * adapters) - batch["y"]) ** 2)

    loss, gradient = jax.value_and_grad(loss_of)(state["adapters"])
    updates, moments = optimizer.update(gradient, state["optimizer"])
    return state | {"adapters": state["adapters"] + updates, "optimizer": moments}, loss
"""


@pytest.fixture
def definitions(reader):
    """The first example, up to its loop."""
    return reader.text("def loss_of").partition("with jr.Run")[0]


def test_the_page_names_the_whole_interface():
    members = [name for name in vars(jr.Run) if not name.startswith("_")]
    fields = [x.name for kind in (jr.Progress, jr.Result) for x in dataclasses.fields(kind)]
    named = {span.removeprefix("jr.").partition("(")[0] for span in markdown.code_spans(PAGE)}
    assert {*jr.__all__, *inspect.signature(jr.Run).parameters, *members, *fields} - named == set()


def test_the_signature_of_stream_is_the_real_one(reader):
    real = inspect.signature(jr.Stream).parameters.values()
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in real])
    shown = " ".join(reader.text("jr.Stream(source").split())
    assert shown == f"jr.Stream{bare}".replace("'", '"')


def test_the_first_example_trains_and_resumes(reader):
    stop = "run.log(loss=loss); run.step == 5 and signal.raise_signal(signal.SIGTERM)"
    reader.python("def loss_of", "import signal", replace={"run.log(loss=loss)": stop}, exits=75)
    assert "resuming from step 5" in reader.python("def loss_of").err
    losses = [row["loss"] for row in history(reader.folder / "runs/a")]
    assert len(losses) == 48
    assert losses[-1] < losses[0] / 1000


def test_an_edited_step_is_refused(reader, definitions):
    reader.python("runs/checked", definitions)
    edited = definitions.replace("0.1 *", "0.2 *").replace("epochs=3", "epochs=4")
    assert "The step's code has changed" in reader.python("runs/checked", edited, exits=1).err


def test_a_step_with_other_arguments_is_wrapped(reader, definitions):
    reader.python("nnx_step", definitions + NNX, NNX_LOOP)
    losses = [row["loss"] for row in history(reader.folder / "runs/nnx")]
    assert losses[-1] < losses[0]


def test_frozen_leaves_are_stored_once(reader, definitions):
    printed = reader.python("runs/tuned", definitions + FINE_TUNE).err
    assert printed.count("saved the frozen leaves") == 1
    assert steps(reader.folder / "runs/tuned") == [32, 48]


def test_a_stream_resumes_in_the_order_of_the_sampler(reader):
    checks = """
assert list(first["id"]) == list(numbers) and first["example_mask"].all()
assert list(second["id"]) == list(next(batches)["id"]) == list(sampler.indices(0, np.arange(4, 8)))
last = next(resumed)
assert list(last["example_mask"]) == [True, True, False, False]
assert list(last["id"][2:]) == list(first["id"][:2])
"""
    imports = "import numpy as np\nimport jaxresume as jr"
    reader.python("get_state", imports, reader.text("jr.IndexSampler") + checks)


def test_train_gives_a_result(reader):
    write_config(reader.folder, mlp_config(reader.folder))
    after = 'print(result.step, result.sample, "params" in result.state)'
    assert reader.python("jr.train(", "import jaxresume as jr", after).out == "35 None True\n"
