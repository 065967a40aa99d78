import json
import math

import pytest

from tests.support.configs import mlp_config, write_config
from tests.support.runs import history, on_disk, steps
from tests.tokens.chats import make_chat_store, turns

PAGE = "docs/reference/evaluation.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

GPT = {"name": "gpt", "layers": 1, "width": 16, "heads": 1}
OWN_LOOP = """
import jax.numpy as jnp, numpy as np
import jaxresume as jr

def stream_of(value, epochs):
    return jr.Stream({"x": np.full(4, value, "float32")}, batch_size=2, epochs=epochs)

def train_step(state, batch):
    return state + batch["x"].mean(), state

def mean_loss(state, batches):
    return np.mean([abs(state - batch["x"]) for batch in batches])

state, stream = jnp.zeros(()), stream_of(1, 5)
sets = {"code": stream_of(0, 1), "web": stream_of(4, 1)}
"""
OWN_TASK = """
import jaxresume as jr
from jaxresume.tasks import classifier, mlp

class Model(mlp.MLP):
    def continue_text(self, prompt, count):
        return prompt + "!" * count

def make_task():
    return jr.Task(lambda rngs: Model([6, 3], 0.0, rngs), classifier.loss, sample=sample)

"""


def test_a_run_is_evaluated_and_its_checkpoints_are_tried(reader):
    for name in ("train", "valid", "code", "web", "new"):
        (reader.folder / f"{name}.txt").write_text(f"Some words of the {name} text. " * 12)
    tiny = {"task": GPT, "data": {"sequence_length": 16}}
    shorter = {"4000": 8, "2000": 4, "500": 2, "64": 4}
    reader.configure("patience: 3", tiny, replace=shorter)
    reader.start("jaxresume train config.yaml").ends(0)
    run = reader.folder / "runs/a"
    recorded = {row["step"]: row["eval"] for row in history(run) if "eval" in row}
    assert list(recorded) == [2, 4, 6, 8]
    names = ("loss", "accuracy", "perplexity", "bits_per_byte")
    metrics = recorded[4]
    assert set(metrics) == {prefix + name for prefix in ("", "code/", "web/") for name in names}
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))
    assert metrics["bits_per_byte"] == pytest.approx(metrics["loss"] / math.log(2))

    before = on_disk(run)
    commands = reader.commands("--step 2000", {"2000": 4, 'time"': 'time" --max-tokens 3'})
    own, new, text = (
        json.loads(reader.start(f"{x.partition('#')[0]} --json").ends(0).out) for x in commands
    )
    assert own == {"step": 4, "metrics": metrics, "history": metrics, "warnings": []}
    assert new["step"] == min(recorded, key=lambda step: recorded[step]["code/bits_per_byte"])
    assert (set(new["metrics"]), new["history"]) == (set(names), None)
    assert bytes(text["prompt_tokens"]) == b"Once upon a time"
    assert (text["step"], len(text["tokens"]), text["stopped"]) == (8, 3, False)
    assert on_disk(run) == before


def test_a_chat_model_answers(reader):
    chats = make_chat_store(reader.folder, [turns("What is JAX?", "Fast.")] * 16)
    config = {
        "run_dir": "runs/chat",
        "task": GPT | {"width": 32},
        "data": {"train": str(chats), "batch_size": 4, "sequence_length": 63},
        "train": {"steps": 80},
        "optimizer": {"learning_rate": 0.01},
    }
    write_config(reader.folder, config)
    reader.start("jaxresume train config.yaml").ends(0)
    assert "Fast." in reader.run("runs/chat").splitlines()


def test_a_loop_of_your_own_keeps_the_best_step_of_a_named_set(reader):
    reader.python("def evaluate", before=OWN_LOOP)
    run = reader.folder / "runs/a"
    assert history(run)[3]["eval"] == {"code/loss": 4, "web/loss": 0}
    assert steps(run) == [4, 8, 10]


def test_a_tasks_own_sample_function_gets_the_flag_that_it_names(reader):
    (reader.folder / "task.py").write_text(OWN_TASK + reader.text("continue_text"))
    config = mlp_config(reader.folder) | {"task": {"name": "task.py:make_task"}}
    write_config(reader.folder, config | {"train": {"steps": 1}})
    reader.start("jaxresume train config.yaml data.eval=null").ends(0)
    assert reader.start("jaxresume sample run --prompt a --max-tokens 2").ends(0).out == "a!!\n"
