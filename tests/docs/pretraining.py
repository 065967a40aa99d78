"""What the tests of the guides to TPUs and to spot GPUs share: tiny inputs, and ways to wait."""

import shlex
import sys
import time

from ruamel.yaml import YAML

from tests.docs.markdown import ROOT
from tests.tokens.chats import chat_tokenizer
from tests.tokens.stores import jsonl, write

RUN = "runs/a"
EXPORTED = {"config.json", "model.safetensors", "tokenizer.json"}


def write_inputs(folder):
    """A corpus, and a tiny tokenizer in a folder that has the name of GPT-2's on the Hub."""
    write(folder / "corpus/a.jsonl", jsonl(f"{n} times {n} is {n * n}." for n in range(1000)))
    chat_tokenizer(folder / "openai-community/gpt2")


def tiny(name):
    """A shipped config, with a tiny model and batch."""
    config = YAML(typ="safe").load(ROOT / f"configs/{name}.yaml")
    config["task"].update(layers=1, heads=1, width=16, vocab_size=128)
    config["data"].update(sequence_length=16, batch_size=16)
    config["train"].update(microbatch_size=16)
    return config


def worker(faults, overrides=""):
    """Shell code for a stand-in TPU worker, which trains on the CPU."""
    return (
        f"PYTHONPATH={shlex.quote(str(ROOT))} JAX_NUM_CPU_DEVICES=1 exec "
        f"{shlex.quote(sys.executable)} -m tests.support.faults '{faults}' \"$@\" {overrides}"
    )


def run_script(cloud, command, *more, **options):
    """Start a command of tpu_scripts/ against the stand-in cloud."""
    script, *arguments = shlex.split(command)
    return cloud.run(script.removeprefix("tpu_scripts/"), *arguments, *more, **options)


def has_checkpoint(bucket):
    time.sleep(0.1)  # This is polled, and the server shares its cores with the run.
    names = bucket.objects(f"{RUN}/checkpoints/")
    saved = (x.removesuffix("/manifest.json") for x in names if x.endswith("/manifest.json"))
    return any(f"{step}.unfinished" not in names for step in saved)


def steps_recorded(bucket, attempt):
    time.sleep(0.1)
    files = bucket.objects(f"{RUN}/attempts/{attempt}/history/").values()
    return sum(content.count(b"\n") - 1 for content in files if content)  # Each has a header.
