"""A task that fits itself to the data, starts from pretrained weights, and exports them again.

Name it in a config as `task: {name: examples/own_family.py:family}`, with arrays `x` and `y`.

jaxresume restore RUN --out my-model --transformers --task examples/own_family.py:family
"""

import json

import numpy as np
import optax
from flax import nnx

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


# PyTorch keeps a linear layer's matrix as [outputs, inputs].
STORED = {"kernel": jr.StoredAs("weight", transposed=True), "bias": jr.StoredAs("bias")}


def read_shape(init_from):
    return {"classes": jr.Pretrained(init_from).config["classes"]}


def load_weights(init_from, params, data):
    return jr.Pretrained(init_from).read_weights(params, STORED.__getitem__, by_rows=True)


def export(folder, trained):
    trained.write_safetensors(folder / "model.safetensors", STORED.__getitem__)
    (folder / "config.json").write_text(json.dumps({"classes": trained.arguments["classes"]}))


def stand_in(config):
    record = {"x": np.zeros((1, 784), np.float32), "y": np.zeros(1, np.int32)}
    return record, "The data was not read, so this assumes 784 inputs."


family = jr.Family(
    make_task,
    shape_keys=["classes"],
    read_shape=read_shape,
    load_weights=load_weights,
    stand_in=stand_in,
    export=export,
    takes_revisions=True,
)
