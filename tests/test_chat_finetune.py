"""The shipped LoRA fine-tune of SmolLM2, from its conversations to a model in `transformers`."""

import signal

import pytest

from jaxresume.data.prepare.prepare import prepare
from jaxresume.tools.drill.drill import drill
from tests.support.runs import ROOT, assert_same_run, history

pytestmark = [pytest.mark.full, pytest.mark.process]

CONFIG = ROOT / "configs/smollm2_chat.yaml"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of Germany?"


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    """Overrides that give each step one short conversation."""
    out, chats = tmp_path_factory.mktemp("chats"), ROOT / "examples/pirate_chats.jsonl"
    prepare([str(chats)], str(out), chat=True, tokenizer=MODEL, eval_fraction=0.05)
    return [f"data.train={out}", f"data.eval={out}", "data.sequence_length=52", "data.batch_size=1"]


def greedy_answer(model):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    tokens = loaded.generate(**prompt, do_sample=False, max_new_tokens=40)[0]
    return tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_it_learns_survives_a_kill_and_answers_alike_in_transformers(
    small_data, processes, tmp_path, run_dir
):
    untuned = greedy_answer(MODEL)
    short = [*small_data, "train.steps=12", "eval.every_steps=4"]
    short += ["checkpoint.every=null", "checkpoint.every_steps=4"]
    baseline = tmp_path / "baseline"
    done = processes.train(CONFIG, *short, f"run_dir={baseline}", f"eval.prompt={QUESTION}").ends(0)
    answer = done.out.removesuffix("\n")
    losses = [row["eval"]["loss"] for row in history(baseline) if "eval" in row]
    print(f"held-out losses {losses}; answers {untuned!r} before and {answer!r} after")
    assert losses[-1] < losses[0]
    assert answer.startswith("Arr!")
    assert not untuned.startswith("Arr!")

    arguments = [CONFIG, *short, f"run_dir={run_dir}", "eval.prompt=null"]
    faults = [["os.rename", r"/8\.saving$", "SIGKILL"]]
    processes.train(*arguments, faults=faults).ends(-signal.SIGKILL)
    assert "run again: identical" in processes.train(*arguments).ends(0).err
    assert_same_run(run_dir, baseline)

    processes.jaxresume("restore", run_dir, f"--out={tmp_path}/out", "--transformers").ends(0)
    assert greedy_answer(tmp_path / "out") == answer


def test_it_passes_a_drill(small_data):
    assert drill(CONFIG, [*small_data, "data.eval=null", "eval.prompt=null"], devices=[1]).passed
