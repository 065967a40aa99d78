"""A task that fits itself to the data, starts from pretrained weights, and exports them again.

Name it in a config as `task: {name: examples/own_family.py:family}`, with arrays `x` and `y`.

jaxresume restore RUN --out my-model --transformers --task examples/own_family.py:family
"""

import json
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from safetensors.numpy import load_file, save

import jaxresume as jr


def loss(model, batch, rngs):
    logits = model(batch["x"]).astype("float32")
    return jr.Loss(optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]))


def check(config):
    if config.train.precision == "float16":
        raise jr.Refused("This model needs float32 or bfloat16, not float16.")


def make_task(data: jr.TaskData, classes: int = 10) -> jr.Task:
    (inputs,) = data.row_shape("x")
    data.require("y", range(classes), f"task.classes is {classes}")
    return jr.Task(
        model=lambda rngs: nnx.Linear(inputs, classes, rngs=rngs),
        loss=loss,
        check=check,
        memory_advice=["task.classes=2"] if classes > 2 else [],
    )


def read_shape(folder):
    return json.loads(Path(folder, "config.json").read_text())


def load_weights(folder, params, data):
    stored = load_file(Path(folder, "model.safetensors"))
    weights = {"kernel": stored["weight"].T, "bias": stored["bias"]}
    return jax.tree.map(lambda new, old: jax.device_put(new, old.sharding), weights, params)


def export(folder, trained):
    weights = {"weight": trained.read("kernel").T.copy(), "bias": trained.read("bias")}
    (folder / "model.safetensors").write_bytes(save(weights))
    (folder / "config.json").write_text(json.dumps({"classes": trained.arguments["classes"]}))


def stand_in(config):
    record = {"x": np.zeros((1, 784), np.float32), "y": np.zeros(1, np.int32)}
    return record, "This is for 784 inputs."


family = jr.Family(
    make_task,
    shape_keys=["classes"],
    read_shape=read_shape,
    load_weights=load_weights,
    stand_in=stand_in,
    export=export,
)
