"""Making token stores, and packing them, as the page shows."""

import json

import pytest
from ruamel.yaml import YAML

from jaxresume.data.prepare.prepare import prepare
from jaxresume.data.tokens import parts
from jaxresume.data.tokens.source import open_store
from jaxresume.errors import Refused
from tests.support.runs import history
from tests.tokens.stores import documents, jsonl, make_store, texts_in, word_tokenizer, write

PAGE = "docs/reference/tokens.md"
pytestmark = [pytest.mark.process, pytest.mark.full]

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [f"the cat sat on mat {number}" for number in range(2000)]


def digits(row, column):
    return "".join(map(str, row.get(column, [])))


def test_a_corpus_becomes_a_store_that_trains(reader):
    write(reader.folder / "corpus/a.jsonl", jsonl(TEXTS))
    reader.run("prepare corpus/")

    base = {
        "run_dir": "run",
        "task": {"name": "gpt", "layers": 1, "heads": 1, "width": 8},
        "data": {"batch_size": 4},
        "train": {"steps": 1},
    }
    reader.configure("reads tokens/train", base, replace={"1024": 16})
    reader.start("jaxresume train config.yaml").ends(0)
    (row,) = history(reader.folder / "run")
    assert "loss" in row["eval"]


def test_each_packing_gives_the_records_of_the_example(reader, tmp_path):
    store, found = make_store(tmp_path, ["ab", "cde", "f"]), []
    for packing in ("windows", "masked_windows", "documents"):
        source = open_store(store, 4, packing)
        for row in (source[number] for number in range(len(source))):
            text = bytes(row["tokens"].tolist()).replace(b"\xff", b"$").decode()
            found.append(
                f"{packing} {text} {digits(row, 'segments')} {digits(row, 'positions')}".split()
            )
    _, *shown = reader.text("ab$cd").splitlines()
    assert sorted(found) == sorted(line.split() for line in shown)


def test_conversations_become_a_chat_store(reader):
    printed = reader.run("pirate_chats.jsonl")
    assert "80 conversations, 4,389 tokens" in printed
    assert "1,228 tokens (28.0%) count in the loss" in printed


def test_the_marked_text_of_the_record_counts(reader, tmp_path):
    chats = reader.save('{"messages"', "chats.jsonl")
    prepare([str(chats)], str(tmp_path / "chats"), chat=True, tokenizer=CHAT_MODEL)
    about = open_store(str(tmp_path / "chats"), 64).about(0)

    text, marks = reader.text("^^^").splitlines()
    assert about["text"].endswith(text.replace(r"\n", "\n"))
    assert about["counted_text"] == [text[marks.index("^") : len(marks)]]


def test_the_parts_of_a_slurm_array_make_one_store(reader, tmp_path):
    corpus = write(tmp_path / "corpus/a.jsonl", jsonl(TEXTS))
    tokenizer = word_tokenizer(tmp_path / "gpt2/tokenizer.json")
    small = {"/data/": f"{tmp_path}/", "/64": "/2", "0.001": "0.1"}

    printed = reader.run("#SBATCH", small, env={"SLURM_ARRAY_TASK_ID": "1"})
    assert "not finished part 0" in printed
    with pytest.raises(Refused) as refusal:
        open_store(str(tmp_path / "tokens"), 4)
    lacking = {"/data/": f"{tmp_path}/", parts.listed([3, 17, 18, 19]): "part 0"}
    reader.shows("is not finished", str(refusal.value), lacking)

    reader.run("#SBATCH", small, env={"SLURM_ARRAY_TASK_ID": "0"})
    prepare([corpus], str(tmp_path / "whole"), tokenizer=tokenizer, eval_fraction=0.1)
    for split in ("train", "eval"):
        assert documents(tmp_path / "tokens" / split) == documents(tmp_path / "whole" / split)


def test_the_pods_of_a_kubernetes_job_make_one_store(reader, s3_bucket, tmp_path):
    s3_bucket.put("corpus/a.jsonl", jsonl(TEXTS).encode())
    small = {"64": 2, "openai-community/gpt2": "bytes"}
    job = YAML(typ="safe").load(reader.text("kind: Job", small))["spec"]
    ((command,),) = (container["args"] for container in job["template"]["spec"]["containers"])

    for index in range(job["completions"]):
        env = {"JOB_COMPLETION_INDEX": str(index)}
        pod = reader.start(f"{command} --json", bucket=s3_bucket, env=env).ends(0)
    assert json.loads(pod.out)["part"]["whole"]["documents"] == len(TEXTS)
    assert texts_in(s3_bucket.download("tokens", tmp_path / "copy")) == TEXTS
