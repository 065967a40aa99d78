"""A task of the user's own can do what a built-in one can."""

import json

import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.cli.main import app
from jaxresume.config.load import load
from jaxresume.job import prepare
from jaxresume.tasks.find import find_family
from jaxresume.tools.export import export
from jaxresume.tools.plan import abstract
from jaxresume.training import hardware
from tests.support.configs import mlp_config
from tests.support.runs import ROOT, bits

FAMILY = f"{ROOT}/examples/own_family.py:family"


def config(folder, **task):
    return {**mlp_config(folder), "task": {"name": FAMILY, **task}, "train": {"steps": 3}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    return folder / "run", jr.train(config(folder, classes=5)).state["params"]


def test_it_exports_when_asked_by_name_and_starts_from_that(trained, tmp_path):
    run, params = trained
    model = tmp_path / "model"
    with pytest.raises(jr.Refused, match=r"For own_family\.py:family, name .* with --task"):
        export(run, model, transformers=True)
    with pytest.raises(jr.Refused, match="not of the task gpt"):
        export(run, model, transformers=True, task="gpt")
    arguments = ["restore", str(run), f"--out={model}", "--transformers", f"--task={FAMILY}"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert json.loads((model / "config.json").read_text()) == {"classes": 5}
    assert load_file(model / "model.safetensors")["weight"].shape == (5, 6)

    again = {**config(tmp_path), "init_from": model, "optimizer": {"learning_rate": 0}}
    with pytest.raises(jr.Refused, match=r"has task\.classes 5, not 4"):
        jr.train(again, ["task.classes=4"])
    assert bits(jr.train(again).state["params"]) == bits(params)
    (model / "model.safetensors").unlink()
    assert jr.train(again, ["train.steps=4"]).step == 4


def test_it_takes_its_shape_from_a_run(trained, tmp_path):
    assert prepare({**config(tmp_path), "init_from": trained[0]}, ()).config.task.classes == 5


def test_it_checks_the_config_before_anything_is_written(tmp_path):
    with pytest.raises(jr.Refused, match="not float16"):
        jr.train(config(tmp_path), ["train.precision=float16"])
    assert not (tmp_path / "run").exists()


def test_it_is_planned_without_its_data_and_gives_advice(tmp_path):
    values = load(config(tmp_path), [f"data.train={tmp_path}/elsewhere.npz"])
    task, assumption = abstract.offline_task(values, find_family(FAMILY))
    assert (task.train[0]["x"].shape, assumption) == (
        (784,),
        "The data was not read, so this assumes 784 inputs.",
    )
    assert hardware.memory_advice(values, 1, task.memory_advice).endswith("or task.classes=2.")


@pytest.mark.parametrize(("remat", "advised"), [(False, True), (True, False)])
def test_a_gpt_advises_remat_until_it_is_on(tmp_path, remat, advised):
    values = load({**config(tmp_path), "task": {"name": "gpt", "remat": remat}}, ["data.train="])
    task, _ = abstract.offline_task(values, find_family("gpt"))
    assert ("task.remat=true" in task.memory_advice) == advised


@pytest.mark.parametrize(
    ("header", "argument", "given", "found"),
    [
        ("", "data", {"data": "wiki"}, "str"),
        ("", "data: str = 'wiki'", {}, "str"),
        ("", "data: jr.TaskData", {}, "TaskData"),
        ("from __future__ import annotations", "data: jr.TaskData", {}, "TaskData"),
    ],
)
def test_only_its_annotation_makes_data_the_opened_data(tmp_path, header, argument, given, found):
    (tmp_path / "own.py").write_text(
        f"{header}\nimport jaxresume as jr\n"
        f"def make({argument}): return jr.Task(None, None, memory_advice=[type(data).__name__])\n"
    )
    values = {**config(tmp_path), "task": {"name": f"{tmp_path}/own.py:make", **given}}
    assert prepare(values, ()).task.memory_advice == [found]


def test_it_reports_tokens_a_second(tmp_path):
    (tmp_path / "own.py").write_text(
        "import jaxresume as jr\nfrom flax import nnx\n"
        "def loss(model, batch, rngs): return jr.Loss(model(batch['x']) ** 2)\n"
        "def make():\n"
        "    return jr.Task(lambda rngs: nnx.Linear(6, 1, rngs=rngs), loss, tokens_per_example=6)\n"
    )
    seen = []
    jr.train(
        {**mlp_config(tmp_path), "task": {"name": f"{tmp_path}/own.py:make"}}, on_step=seen.append
    )
    last = [progress for progress in seen if progress.examples_per_second][-1]
    assert last.tokens_per_second == pytest.approx(6 * last.examples_per_second)
