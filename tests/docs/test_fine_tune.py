"""The guide, with a tiny model. tests/test_chat_finetune.py trains the real one on this config."""

import importlib.util
import json
import shutil

import pytest

from jaxresume.config.load import load
from tests.docs.tiny_models import write_chat_model
from tests.pretrained.models import stored_tensors
from tests.support.runs import ROOT, assert_same_run, history

PAGE = "docs/guides/fine-tune.md"
NOT_RUN = {
    "pip install '.[text]'": "It only installs. tests/docs/test_every_page.py checks the extra.",
    "hf download": "The model is gated, and plan needs the CUDA compiler. "
    "tests/tools/test_plan.py plans for an H100 where that is installed.",
}
pytestmark = [pytest.mark.process, pytest.mark.full]

CHATS = ROOT / "examples/pirate_chats.jsonl"


def test_the_config_and_the_conversations_are_the_shipped_ones(reader):
    config = reader.save("run_dir: runs/smollm2_chat", "chat.yaml")
    assert load(config) == load(ROOT / "configs/smollm2_chat.yaml")
    lines = CHATS.read_text().splitlines()
    assert (reader.text("Tell me about owls").splitlines(), len(lines)) == (lines[:2], 80)


def test_from_conversations_to_transformers_and_peft(reader, processes):
    base = write_chat_model(reader.folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    run = reader.folder / "runs/smollm2_chat"
    reader.run("--out data/chats")
    config = reader.save("run_dir: runs/smollm2_chat", "chat.yaml")
    reader.run("chat.yaml --check")
    assert not run.exists()

    printed = reader.run("starting a new run", exits=75, faults=[["step", 12, "SIGINT"]])
    reader.shows("stopped at step", printed)
    reader.run("resuming from step")
    processes.train(config, "run_dir=unstopped", "eval.prompt=null", cwd=reader.folder).ends(0)
    assert_same_run(run, reader.folder / "unstopped")
    losses = [row["eval"]["loss"] for row in history(run) if "eval" in row]
    assert losses[0] > losses[1] > losses[2]

    (command,) = reader.commands("jaxresume sample")
    sample = json.loads(reader.start(f"{command} --json").ends(0).out)
    reader.run("--out models/pirate --transformers")
    reader.run("--out models/pirate-adapters")
    merged, original = stored_tensors(reader.folder / "models/pirate"), stored_tensors(base)
    changed = {name for name in original if (merged[name] != original[name]).any()}
    assert changed == {name for name in original if "_proj" in name}

    if not importlib.util.find_spec("peft"):
        pytest.skip("The last two blocks need torch, transformers and peft.")
    # One program runs both blocks, because the imports take most of its time.
    compare = [
        f"assert answer.tolist() == {sample['tokens']}, answer",
        "merged = model(output).logits",
        reader.text("AutoPeftModelForCausalLM"),
        "assert (model(output).logits - merged).abs().max() < 1e-4",
    ]
    reader.python("apply_chat_template", after="\n".join(compare))


def test_the_larger_models_config_trains_on_a_cpu(reader):
    write_chat_model(reader.folder / "meta-llama/Llama-3.1-8B-Instruct")
    shutil.copy(CHATS, reader.folder / "my_chats.jsonl")
    reader.run("my_chats.jsonl")
    reader.save("run_dir: runs/llama_chat", "large.yaml", {"length: 2048": "length: 128"})
    reader.run("jaxresume train large.yaml")
    rows = history(reader.folder / "runs/llama_chat")
    assert [row["epoch"] for row in rows if "eval" in row] == [0, 1]
    exported = json.loads((reader.folder / "models/llama_chat/config.json").read_text())
    assert exported["torch_dtype"] == "bfloat16"
