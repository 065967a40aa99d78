import inspect
import json
import re
import shutil
from dataclasses import fields

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.run.directory.attempts import RunDirectory
from jaxresume.tasks.find import BUILT_IN
from tests.docs import markdown
from tests.pretrained.models import TEXT
from tests.support.configs import mlp_config
from tests.support.runs import ROOT, history

PAGE = "docs/reference/models.md"
pytestmark = [pytest.mark.process, pytest.mark.full]


def test_every_argument_and_every_field_has_a_row():
    cells = re.findall(r"^\| (`.*?`) \|", (markdown.ROOT / PAGE).read_text(), re.MULTILINE)
    listed = set(re.findall(r"\w+", " ".join(cells)))
    arguments = {
        x for one in BUILT_IN.values() for x in inspect.signature(one.make_task).parameters
    }
    names = {field.name for kind in (jr.Task, jr.Family) for field in fields(kind)}
    assert (arguments | names) - listed == {"data"}


def test_a_small_llama_continues_its_prompt(reader, monkeypatch):
    monkeypatch.chdir(reader.folder)
    shutil.copy(TEXT, "book.txt")
    result = jr.train(reader.save("runs/small_llama", "config.yaml", {"500": "2"}))
    assert re.fullmatch("Once upon a time.+", result.sample, re.DOTALL)
    assert result.state["params"]["layers"]["mlp"]["up_proj"]["kernel"].shape == (2, 64, 192)


def test_a_run_of_the_release_switches_to_the_current_defaults(reader):
    shutil.copytree(ROOT / "tests/fixtures/gpt-0.1", reader.folder, dirs_exist_ok=True)
    shutil.copy(reader.folder / "config.json", reader.folder / "config.yaml")
    assert "resuming from step 3" in reader.run("task.loss=pieces")
    settings = RunDirectory(reader.folder / "saved").latest().conditions.settings
    assert (settings["task.attention"], settings["task.loss"]) == ("auto", "pieces")


def test_a_task_of_your_own_with_and_without_task_data(reader, monkeypatch):
    def write_data(inputs, classes):
        y = np.arange(64) % classes
        for name in ("train.npz", "test.npz"):
            np.savez(name, x=np.eye(inputs, dtype=np.float32)[y], y=y)

    monkeypatch.chdir(reader.folder)
    task, config = reader.save("class Net", "my_task.py"), reader.save("my_task.py:", "config.yaml")
    write_data(inputs=784, classes=10)
    assert jr.train(config).state["params"]["hidden"]["kernel"].shape == (784, 64)
    losses = [row["eval"]["loss"] for row in history("runs/mine") if "eval" in row]
    assert losses[0] > losses[1] > losses[2]

    task.write_text(f"{task.read_text()}\n\n{reader.text('data: jr.TaskData')}")
    write_data(inputs=12, classes=11)
    with pytest.raises(jr.Refused, match="the model has 10 classes"):
        jr.train(config, ["run_dir=fitted"])
    write_data(inputs=12, classes=10)
    assert jr.train(config, ["run_dir=fitted"]).state["params"]["hidden"]["kernel"].shape == (
        12,
        64,
    )


def test_a_linen_model_is_trained_and_loaded(reader):
    reader.run("run_dir=runs/linen", {"run_dir=": "train.epochs=2 run_dir="})
    before = """
        import flax.linen as nn
        import jax

        import jaxresume as jr
        from examples.linen_task import Net, quadrants

        module, data = Net(64), quadrants(1000, seed=1)
        x = data["x"]
    """
    done = reader.python("nn.meta.unbox", before, "print((logits.argmax(-1) == data['y']).mean())")
    evaluated = history(reader.folder / "runs/linen")[-1]["eval"]["accuracy"]
    assert float(done.out) == pytest.approx(evaluated, abs=0.002)
    assert evaluated > 0.9


def test_a_family_of_your_own_is_exported(reader):
    task = {"name": f"{ROOT}/examples/own_family.py:family", "classes": 3}
    changes = {"run_dir": reader.folder / "runs/mine", "task": task, "train": {"steps": 1}}
    jr.train(mlp_config(reader.folder) | changes)
    reader.run("--task examples/own_family.py")
    assert json.loads((reader.folder / "my-model/config.json").read_text()) == {"classes": 3}
