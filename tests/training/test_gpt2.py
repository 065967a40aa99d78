"""GPT-2 in and out. The test against `transformers` downloads a model."""

import json
import shutil
import signal
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.job import prepare
from jaxresume.tools.drill.drill import drill
from jaxresume.tools.export import export
from tests.support.runs import bits

TEXT = Path(sysconfig.get_path("stdlib"), "LICENSE.txt")
TINY = {"name": "gpt", "layers": 1, "heads": 2, "width": 16}


def config(folder, name, task, **more):
    data = {"train": str(TEXT), "batch_size": 4, "sequence_length": 16}
    return {"run_dir": folder / name, "task": task, "data": data, "train": {"steps": 2}, **more}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    result = jr.train(config(folder, "run", TINY))
    export(folder / "run", folder / "model", transformers=True)
    return folder / "model", result.state["params"]


def test_what_goes_out_comes_in_again_and_a_resume_needs_it_no_more(exported, tmp_path):
    model = shutil.copytree(exported[0], tmp_path / "model")
    again = config(
        tmp_path, "run", {"name": "gpt"}, init_from=model, optimizer={"learning_rate": 0}
    )
    assert bits(jr.train(again).state["params"]) == bits(exported[1])
    shutil.rmtree(model)
    assert jr.train(again, ["train.steps=3"]).step == 3


@pytest.mark.parametrize(
    ("change", "overrides", "words"),
    [
        ({}, ["task.layers=3"], "has task.layers 1, not 3"),
        ({"activation_function": "relu"}, [], "not a plain GPT-2"),
        ({"n_layer": 2}, [], r"h\.1\."),
        ({"n_positions": 32}, [], r"wpe\.weight .* has the shape"),
        ({"vocab_size": 50257}, [], "tokenized with bytes, which is not the tokenizer"),
    ],
)
def test_what_does_not_fit_is_refused(exported, tmp_path, change, overrides, words):
    model = shutil.copytree(exported[0], tmp_path / "model")
    described = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(described | change))
    with pytest.raises(jr.Refused, match=words):
        jr.train(config(tmp_path, "run", {"name": "gpt"}, init_from=model), overrides)
    assert not (tmp_path / "run").exists()


def test_a_gpt_takes_its_heads_from_the_checkpoint_that_it_starts_from(exported, tmp_path):
    values = config(tmp_path, "run", {"name": "gpt"}, init_from=exported[0].parent / "run")
    assert prepare(values, ()).config.task.model_extra["heads"] == 2
    with pytest.raises(jr.Refused, match=r"has task\.heads 2, not 4"):
        prepare(values, ["task.heads=4"])


@pytest.mark.full
@pytest.mark.process
def test_a_drill_of_a_pretrained_model_on_a_mixture(exported, tmp_path):
    values = config(tmp_path, "run", {"name": "gpt"}, init_from=exported[0])
    values["data"]["train"] = {name: {"path": str(TEXT)} for name in "ab"}
    assert drill(values).passed


@pytest.mark.full
@pytest.mark.process
def test_distilgpt2_matches_transformers_before_and_after_fine_tuning(processes, tmp_path, run_dir):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    name, tokens = "distilbert/distilgpt2", tmp_path / "tokens"
    processes.jaxresume("prepare", TEXT, f"--out={tokens}", f"--tokenizer={name}").ends(0)
    data = f"data={{train: {tokens}, batch_size: 4, sequence_length: 32, packing: documents}}"
    short = [data, "train={steps: 6}", "optimizer={learning_rate: 1e-4}", "eval={}"]
    short += ["checkpoint={every_steps: 2}"]

    def gap(ours, folder):
        ids = transformers.AutoTokenizer.from_pretrained(folder)("Python is a language that")
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
        logits = theirs(torch.tensor([ids["input_ids"]])).logits.detach().numpy()
        return float(np.abs(ours(np.array([ids["input_ids"]])) - logits).max())

    file = "configs/gpt2_finetune.yaml"
    still = ["train.steps=1", "optimizer.learning_rate=0", f"run_dir={tmp_path}/still"]
    before = gap(jr.train(file, [*short, *still]).model, name)
    faults = [["os.rename", r"/4\.saving$", "SIGKILL"]]
    processes.train(file, *short, f"run_dir={run_dir}", faults=faults).ends(-signal.SIGKILL)
    err = processes.train(file, *short, f"run_dir={run_dir}").ends(0).err
    assert "run again: identical" in err
    processes.jaxresume("restore", run_dir, f"--out={tmp_path}/out", "--transformers").ends(0)
    tuned = jr.train(file, [*short, f"run_dir={run_dir}"]).model
    after = gap(tuned, tmp_path / "out")
    print(f"largest difference in a logit: {before:.2g} imported, {after:.2g} exported")
    assert max(before, after) < 1e-3 < gap(tuned, name)
