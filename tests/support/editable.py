"""A task in two files, which a test writes, edits and moves."""

from tests.support.configs import write_blobs

LAYERS = """
import jax

@jax.custom_vjp
def gate(x):
    return x

gate.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * 0.5,))

def activate(hidden):
    return gate(jax.nn.relu(hidden))
"""

TASK = """
import jax, numpy as np, optax
from flax import nnx
import jaxresume as jr
from edited_layers import activate

WEIGHTS = np.ones(300_000, "float32")
WEIGHTS[123_456] = 1.0

class Net(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.down(jr.constrain(activate(self.up(x)), "batch", None))

def make_task(scale: float = 1.0):
    def loss(model, batch, rngs):
        logits = model(batch["x"]) * scale
        error = (logits - jax.nn.one_hot(batch["y"], 3)) ** 2 * 0.75
        metrics = {name: getattr(logits, name)(1) for name in {"min", "max", "mean", "std"}}
        return jr.Loss(error * jax.numpy.asarray(WEIGHTS)[batch["y"], None], metrics=metrics)

    return jr.Task(Net, loss, optimizer=lambda rate: optax.sgd(rate, momentum=0.9))
"""


def write_task(folder, *edits):
    """Each of `edits` is a text and what replaces it. Returns the `task.name`."""
    folder.mkdir(exist_ok=True)
    for name, source in (("edited_layers.py", LAYERS), ("task.py", TASK)):
        for old, new in edits:
            source = source.replace(old, new)
        (folder / name).write_text(source)
    assert all(old in LAYERS + TASK for old, _ in edits)
    return f"{folder}/task.py:make_task"


def config_for(folder):
    return {
        "run_dir": str(folder / "run"),
        "task": {"name": write_task(folder / "code")},
        "data": {"train": write_blobs(folder / "train.npz", 100), "batch_size": 16},
        "train": {"steps": 40, "strict": True},
        "checkpoint": {"every_epochs": None},
    }
