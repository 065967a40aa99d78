import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxresume as jr
from jaxresume.cli.main import app
from jaxresume.tools.trying.sample import Options, sample
from tests.pretrained.models import TEXT, text_config
from tests.support.configs import mlp_config
from tests.support.runs import on_disk
from tests.tokens.chats import make_chat_store, turns
from tests.tokens.stores import make_store, word_tokenizer

GREEDY = Options(temperature=0, max_tokens=8)
TASK = """
from pathlib import Path
import jaxresume as jr
from jaxresume.tasks import classifier, mlp

print("imported")
Path(__file__).with_suffix(".ran").touch()

def make_task():
    def sample(model, prompt, max_tokens=1):
        return f"{Path('word.txt').read_text()} {prompt * max_tokens} {model.layers[0].bias[0]}"
    return jr.Task(lambda rngs: mlp.MLP([6, 3], 0.0, rngs), classifier.loss, sample=sample)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A gpt that has learnt a few words, each of which is followed by the end of a text."""
    folder = tmp_path_factory.mktemp("gpt")
    words = str(word_tokenizer(folder / "words.json"))
    config = text_config(folder, {"name": "gpt", "layers": 1, "width": 32, "heads": 2}, 40)
    config["data"]["train"] = make_store(folder, ["the cat sat"] * 60, tokenizer=words)
    config["optimizer"] = {"learning_rate": 0.01}
    jr.train(config, ["train.ema_decay=0.5"])
    return folder


def test_a_greedy_text_has_only_the_new_tokens_and_ends_at_the_stop_token(trained):
    before = on_disk(trained)
    result = sample(trained / "run", "the", options=GREEDY)
    assert (result.step, result.text, result.stopped, len(result.tokens)) == (
        40,
        "cat sat",
        True,
        3,
    )
    assert result.prompt_tokens == [1]  # Its tokenizer has a BOS token, but its data had none.
    cut = sample(trained / "run", "the", options=Options(temperature=0, max_tokens=1))
    assert (cut.text, cut.tokens, cut.stopped) == ("cat", result.tokens[:1], False)
    assert on_disk(trained) == before


@pytest.mark.full
def test_the_seed_decides_the_draws(trained):
    def drawn(seed):
        options = Options(temperature=50, max_tokens=8, seed=seed)
        return sample(trained / "run", "the", options=options).tokens

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.full
def test_without_its_token_store_a_run_needs_a_tokenizer(trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    attempt = run / "attempts/1/attempt.json"
    store = json.loads(attempt.read_text())["config"]["data"]["train"]
    aside = shutil.move(store, tmp_path / "aside")
    try:
        with pytest.raises(jr.Refused, match="Name one with --tokenizer"):
            sample(run, "the")
        named = Options(temperature=0, tokenizer=str(trained / "words.json"))
        assert sample(run, "the", options=named).text == "cat sat"
    finally:
        shutil.move(aside, store)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "--temperature must"),
        ({"temperature": np.nan}, "--temperature must"),
        ({"max_tokens": 0}, "--max-tokens must"),
        ({"seed": 2**32}, "--seed must"),
        ({"chat": True}, "--chat needs a chat template"),
        ({"tokenizer": "bytes"}, "mean other text"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(trained, options, message):
    with pytest.raises(jr.Refused, match=message):
        sample(trained / "run", "the", options=Options(**options))


@pytest.mark.process
def test_a_classifier_cannot_write(job):
    with pytest.raises(jr.Refused, match="The task mlp cannot write text"):
        sample(job.baseline, "a")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "task.py").write_text(TASK)
    (folder / "word.txt").write_text("said")
    config = mlp_config(folder) | {"run_dir": "run", "task": {"name": "task.py:make_task"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        said = jr.train(config, ["eval.prompt=aa", "train.epochs=2"]).sample
    (folder / "train.npz").rename(folder / "moved.npz")
    return folder, said


@pytest.mark.process
def test_a_tasks_own_function_gets_the_flags_that_it_names(own, processes):
    (folder, said), flags = own, ["--prompt", "a", "--max-tokens", "2", "--json"]
    result = json.loads(processes.jaxresume("sample", folder / "run", *flags).ends(0).out)
    assert (result["text"], result["tokens"]) == (said, None)
    with pytest.raises(jr.Refused, match="cannot honour --chat, --temperature"):
        sample(folder / "run", "a", options=Options(chat=True, temperature=0))


def test_the_commands_that_only_read_run_none_of_the_tasks_code(own, tmp_path):
    run, mark = own[0] / "run", own[0] / "task.ran"
    mark.unlink(missing_ok=True)
    for command in [
        *([name, run] for name in ("history", "status", "checkpoints", "inspect", "verify")),
        ["runs", run],
        ["diff", run, run],
        ["compare", run, run],
        ["records", run, "--step", 1, "--data", own[0] / "moved.npz"],
        ["report", run, "--out", tmp_path / "report.html"],
        ["restore", run, "--out", tmp_path / "weights.npz"],
        ["fork", run, tmp_path / "fork", "--step", 7],
    ]:
        assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0, command
        assert not mark.exists(), command
    sample(run, "a")
    assert mark.exists()
    for name in ("eval", "sample"):
        assert "runs the task's code" in CliRunner().invoke(app, [name, "--help"]).output


@pytest.mark.full
def test_a_chat_is_answered_in_the_stores_template(tmp_path):
    chats = make_chat_store(tmp_path, [turns("a?", "Yes.")] * 16)
    config = text_config(tmp_path, {"name": "llama", "layers": 1, "width": 32}, 80)
    config["data"] |= {"train": chats, "sequence_length": 63}
    jr.train(config | {"optimizer": {"learning_rate": 0.01}})
    answer = sample(tmp_path / "run", "a?", options=Options(chat=True))
    assert (answer.text, answer.stopped) == ("Yes.", True)
    plain = sample(tmp_path / "run", "a?", options=GREEDY)
    assert len(plain.prompt_tokens) == 2 < len(answer.prompt_tokens)


@pytest.mark.full
def test_a_model_of_bytes_writes_without_its_text_and_warns_past_its_context(tmp_path, caplog):
    config = text_config(tmp_path, {"name": "gpt", "layers": 1, "width": 16})
    config["data"]["train"] = str(shutil.copy(TEXT, tmp_path / "train.txt"))
    jr.train(config)
    options = Options(max_tokens=20)
    wanted = sample(tmp_path / "run", "The", options=options)
    assert "the model's context holds 16" in caplog.text
    (tmp_path / "train.txt").unlink()
    assert sample(tmp_path / "run", "The", options=options) == wanted
