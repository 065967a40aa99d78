import json
import shutil

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.tools.export import export
from tests.docs.tiny_models import write_chat_model
from tests.pretrained.models import TEXT, random, stored_tensors, text_config, write_model
from tests.support.configs import mlp_config
from tests.support.runs import bits, saved_state

PAGE = "docs/reference/pretrained.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

STACKED_TASK = """
import optax
from flax import nnx

import jaxresume as jr


class Stack(nnx.Module):
    def __init__(self, rngs):
        kernel = nnx.Param(rngs.normal((2, 6, 3)))
        self.up, self.norm = nnx.Dict(kernel=kernel), nnx.RMSNorm(6, rngs=rngs)


def loss(model, batch, rngs):
    logits = (model.norm(batch["x"]) @ model.up.kernel[...]).sum(0)
    return jr.Loss(optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]))


def make_task():
    return jr.Task(Stack, loss)

"""


def test_from_text_to_an_exported_model(reader):
    base = write_chat_model(reader.folder / "HuggingFaceTB/SmolLM2-135M")
    (reader.folder / "corpus").mkdir()
    shutil.copy(TEXT, reader.folder / "corpus")
    reader.save("run_dir: runs/tuned", "config.yaml", {"512": "16", "200": "2"})
    reader.run("jaxresume prepare")
    before, after = stored_tensors(base), stored_tensors(reader.folder / "my-model")
    assert before.keys() == after.keys()
    # Two steps of Adam move a weight by at most twice the rate, and a little more.
    assert all(0 < np.abs(after[name] - before[name]).max() < 0.003 for name in before)
    assert (reader.folder / "my-model/tokenizer.json").exists()


def test_lora_is_exported_alone_and_loaded_merged(reader):
    run = reader.folder / "runs/lora"
    task = {"name": "llama", "layers": 2, "width": 16}
    base = text_config(reader.folder, task, 2, run_dir=str(run), optimizer={"learning_rate": 0.1})
    jr.train(reader.configure("also_train", base))
    reader.run("--peft")
    adapters = json.loads((reader.folder / "my-adapters/adapter_config.json").read_text())
    assert (adapters["r"], adapters["lora_alpha"]) == (8, 16)
    assert adapters["target_modules"] == ["q_proj", "v_proj"]
    assert len(adapters["modules_to_save"]) == 2 * 2 + 1

    keep = "np.savez('merged.npz', **params['layers']['self_attn']['q_proj'])"
    reader.python("merge_lora=True", "import jaxresume as jr, numpy as np", keep)
    merged = np.load(reader.folder / "merged.npz")
    stored = saved_state(run)["params"]["layers"]["self_attn"]["q_proj"]
    assert list(merged) == ["kernel"]
    assert stored["lora_b"].any()
    expected = stored["kernel"] + 16 / 8 * stored["lora_a"] @ stored["lora_b"]
    np.testing.assert_allclose(merged["kernel"], expected, atol=1e-6)


def test_frozen_layers_keep_their_weights_and_update_their_statistics(reader):
    images = np.random.default_rng(0).random((8, 4, 4), np.float32)
    np.savez(reader.folder / "images.npz", x=images, y=np.arange(8) % 2)
    base = {
        "run_dir": str(reader.folder / "run"),
        "task": {"name": "resnet", "widths": [2, 2]},
        "data": {"train": str(reader.folder / "images.npz"), "batch_size": 4},
        "train": {"steps": 2},
        "checkpoint": {"every_steps": 1},
    }
    jr.train(reader.configure("freeze: [stem", base))
    first, second = (bits(jr.restore(reader.folder / "run", step)) for step in (1, 2))
    changed = {name for name in first if first[name] != second[name]}
    assert {name.split("/")[1] for name in changed if name.startswith("params/")} == {"head"}
    assert "model_state/stem/norm/mean" in changed


def test_a_model_of_your_own_goes_in_and_out(reader):
    file = reader.folder / "stack.py"
    file.write_text(STACKED_TASK + reader.text("def stored_as"))
    shapes = {f"model.layers.{layer}.mlp.up_proj.weight": (3, 6) for layer in (0, 1)}
    tensors = random(shapes | {"model.norm.weight": (6,)})
    model = write_model(reader.folder / "model", tensors | random({"rope.inv_freq": (2,)}), {})
    config = mlp_config(reader.folder) | {
        "init_from": model,
        "task": {"name": f"{file}:family"},
        "train": {"steps": 1},
        "optimizer": {"name": "sgd", "learning_rate": 0},
    }
    kernel = jr.train(config).state["params"]["up"]["kernel"]
    np.testing.assert_array_equal(kernel[1], tensors["model.layers.1.mlp.up_proj.weight"].T)
    export(config["run_dir"], reader.folder / "out", transformers=True, task=f"{file}:family")
    assert bits(stored_tensors(reader.folder / "out")) == bits(tensors)
