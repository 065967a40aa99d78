import json
import re
import shlex
import shutil

import numpy as np
import pytest

import jaxresume as jr
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import read
from jaxresume.tools.trying import model
from jaxresume.tools.trying.evaluate import checked_overrides, evaluate
from tests.pretrained.models import TEXT, qwen2_tensors, text_config, write_model
from tests.support.configs import mlp_config, train_until, write_blobs, write_config
from tests.support.loops import loop
from tests.support.pipelines import task_config
from tests.support.runs import flip_a_bit, history, on_disk, steps
from tests.tokens.stores import WORDS, make_store, word_tokenizer, write


def recorded(run):
    return {row["step"]: row["eval"] for row in history(run) if "eval" in row}


def on(path):
    return checked_overrides(str(path), [])


@pytest.fixture(scope="module")
def _home(tmp_path_factory):
    """A run with relative paths, which keeps the evaluated steps 7, 14 and 21, and 10 and 20."""
    folder = tmp_path_factory.mktemp("home")
    config = mlp_config(folder) | {"run_dir": "run"}
    config["data"] |= {"train": "train.npz", "eval": "eval.npz"}
    config["checkpoint"] = {"every_steps": 10, "keep_last": None}
    write_config(folder, config)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        jr.train("config.yaml")
    return folder


@pytest.fixture
def home(_home, tmp_path):
    return shutil.copytree(_home, tmp_path / "home")


def test_each_step_gets_the_figures_of_the_history_and_the_run_is_not_changed(home):
    before, wanted = on_disk(home), recorded(home / "run")
    best = min(wanted, key=lambda step: wanted[step]["loss"])
    for choice, step in ((7, 7), ("best", best)):
        result = evaluate(home / "run", choice)
        assert (result.step, result.metrics, result.warnings) == (step, wanted[step], [])
    between = evaluate(home / "run", 10)
    assert between.history is None
    assert wanted[7]["loss"] > between.metrics["loss"] > wanted[14]["loss"]
    assert on_disk(home) == before


@pytest.mark.process
def test_the_command_imitates_the_runs_devices(home, processes, tmp_path):
    done = processes.jaxresume("eval", home / "run", "--json", devices=1, cwd=tmp_path).ends(0)
    result = json.loads(done.out)
    assert (result["step"], result["metrics"]) == (21, recorded(home / "run")[21])
    assert done.err == ""


def test_new_data_gets_the_figures_of_a_run_that_had_it(home, monkeypatch, caplog):
    monkeypatch.chdir(home)
    write_blobs(home / "new data.npz", 23, seed=5)
    jr.train("config.yaml")
    assert "jaxresume eval" not in caplog.text
    jr.train("config.yaml", ["data.eval=new data.npz"])
    command = shlex.split(caplog.text.partition("to do that: ")[2].splitlines()[0])
    assert command == ["jaxresume", "eval", "run", "--data", "new data.npz"]
    jr.train("config.yaml", ["data.eval=new data.npz", "run_dir=other"])
    result = evaluate("run", overrides=on("new data.npz"))
    assert result.metrics == recorded("other")[21] != recorded("run")[21]
    assert result.history is None


@pytest.mark.full
def test_named_sets_are_evaluated_unless_other_data_is_named(tmp_path, caplog):
    for name in ("code", "web"):
        (tmp_path / name).write_text(f"Some {name} that was held out. " * 9)
    config = text_config(tmp_path, {"name": "gpt", "layers": 1, "width": 16}, 3, optimizer={})
    config["data"] |= {"batch_size": 8, "batch_ramp": {1: 4, 3: 8}}
    config["checkpoint"] = {"keep_best": 1, "best_metric": "code/loss"}
    run, code, web = tmp_path / "run", *(f"eval.sets.{x}={tmp_path / x}" for x in ("code", "web"))
    jr.train(config, [code])
    wanted = recorded(run)[3]
    assert evaluate(run).metrics == wanted
    alone = evaluate(run, overrides=on(tmp_path / "code")).metrics
    assert {f"code/{name}": x for name, x in alone.items()} == wanted
    jr.train(config, [code])
    assert "jaxresume eval" not in caplog.text
    jr.train(config, [code, web])
    assert f"jaxresume eval {run} {code} {web}\n" in caplog.text
    both = evaluate(run, overrides=checked_overrides(None, [code, web])).metrics
    assert wanted.items() < both.items()
    (tmp_path / "code").write_text("Other text under the same name. " * 9)
    jr.train(config, [code])
    assert f"jaxresume eval {run} {code}\n" in caplog.text


def test_the_printed_command_leaves_out_what_the_config_has_dropped(home, monkeypatch, caplog):
    monkeypatch.chdir(home)
    (home / "eval.npz").rename(home / "web.npz")
    jr.train("config.yaml", ["data.eval=null", "eval.sets.web=web.npz"])
    _, _, run, *words = shlex.split(caplog.text.partition("to do that: ")[2].splitlines()[0])
    wanted = {f"web/{name}": x for name, x in recorded(run)[21].items()}
    assert evaluate(run, overrides=checked_overrides(None, words)).metrics == wanted


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("b.txt", "not key=value. Name data with --data PATH"),
        ("eval.set.web=b.txt", r"Unknown key eval\.set\. Did you mean eval\.sets"),
        ("data.batch_size=4", "the run's own settings"),
    ],
)
def test_a_word_that_is_no_override_is_told_from_a_key_that_is_fixed(word, message):
    with pytest.raises(jr.Refused, match=message):
        checked_overrides("a.txt", [word])


def test_text_is_not_taken_for_the_tokens_of_a_store_that_is_gone(tmp_path):
    words = word_tokenizer(tmp_path / "words.json", [*WORDS, *map(str, range(300))])
    config = text_config(tmp_path, {"name": "gpt", "layers": 1, "width": 8, "heads": 1})
    config["data"]["train"] = make_store(tmp_path, ["the cat sat"] * 20, tokenizer=words)
    jr.train(config)
    moved = shutil.move(config["data"]["train"], tmp_path / "moved")
    with pytest.raises(jr.Refused, match=r"has 309 tokens, but .* with bytes, which has 256"):
        evaluate(tmp_path / "run", overrides=on(TEXT))
    assert evaluate(tmp_path / "run", overrides=on(moved)).metrics["loss"] > 0


def test_text_that_may_not_be_what_the_model_reads(tmp_path, caplog):
    np.save(ids := tmp_path / "ids.npy", np.arange(300, dtype="uint16"))
    text = write(tmp_path / "web.txt", "Some text that was held out. " * 3)
    task = {"name": "gpt", "layers": 1, "width": 8, "heads": 1, "vocab_size": 300}
    run, doubt = tmp_path / "run", "web.txt are bytes, and the model has 300 tokens"
    jr.train(text_config(tmp_path, task), [f"data.train={ids}", f"eval.sets.web={text}"])
    assert caplog.text.count(doubt) == 1
    wide = write(tmp_path / "wide.txt", ("As Windows saves it. " * 3).encode("utf-16"))
    for overrides in (on(wide), [f"eval.sets.wide={wide}"]):
        with pytest.raises(jr.Refused, match="is UTF-16 text"):
            evaluate(run, overrides=overrides)
    ids.unlink()
    caplog.clear()
    evaluate(run, overrides=on(text))
    assert caplog.text.count(doubt) == 1


def test_a_changed_argument_of_the_task_is_named(home, caplog):
    evaluate(home / "run")
    assert "arguments differ from the run" not in caplog.text
    evaluate(home / "run", overrides=["task.dropout=0.75"])
    assert re.search(r"arguments differ from the run's: task\.dropout \S+ -> 0\.75", caplog.text)


def test_bad_input_is_refused_with_the_way_out(home, tmp_path):
    run = home / "run"
    np.savez(tmp_path / "odd.npz", x=np.zeros((4, 6), "float32"), y=[0, 1, 2, 7])
    for step, overrides, message in [
        (8, [], "has no step 8. Choose from: 7, 10, 14, 20, 21"),
        (21, on(tmp_path / "odd.npz"), "holds 7, outside 0..2"),
        (21, on(tmp_path / "none.npz"), "none.npz"),
        (21, ["data.eval=null"], "Name some with --data PATH"),
        (21, ["task.hidden=[48]"], "does not build the model"),
    ]:
        with pytest.raises(jr.Refused, match=message):
            evaluate(run, step, overrides)
    for data, overrides in [("", []), ("a", ["data.eval=b"]), (None, ["seed=1"]), (None, ["mesh"])]:
        with pytest.raises(jr.Refused):
            checked_overrides(data, overrides)
    with pytest.raises(jr.Refused, match="is not inside a run"):
        evaluate(shutil.copytree(run / "checkpoints/7", tmp_path / "7"))
    loop(tmp_path / "own")
    with pytest.raises(jr.Refused, match=r"a loop of your own.*jr\.restore"):
        evaluate(tmp_path / "own")


def test_advice_for_a_key_that_eval_does_not_take_is_corrected(home, tmp_path):
    with pytest.raises(jr.Refused, match="does not divide among 4 devices") as refusal:
        evaluate(home / "run", overrides=["train.microbatch_size=2"])
    (note,) = refusal.value.__notes__
    assert note.startswith("This command cannot change data.batch_size:")

    jr.train(text_config(tmp_path, {"name": "gpt", "layers": 1, "width": 8, "heads": 1}))
    with pytest.raises(jr.Refused, match=r"cannot change data\.sequence_length:"):
        evaluate(tmp_path / "run", overrides=on(write(tmp_path / "short.txt", "ab")))


def test_data_that_is_gone_or_has_changed(home, caplog):
    run, wanted = home / "run", recorded(home / "run")[21]
    (home / "train.npz").unlink()
    assert evaluate(run).metrics == wanted
    assert "train.npz is gone" in caplog.text
    moved = (home / "eval.npz").rename(home / "moved.npz")
    with pytest.raises(jr.Refused, match=r"eval\.npz is gone.*data\.eval=PATH"):
        evaluate(run)
    assert evaluate(run, overrides=on(moved)).metrics == wanted
    write_blobs(home / "eval.npz", 37, seed=9)
    (warning,) = evaluate(run).warnings
    assert "The evaluation data or the task's code has changed" in warning


@pytest.mark.full
def test_another_mesh_is_said_to_round_otherwise(home):
    result = evaluate(home / "run", 10, ["mesh.data=2", "mesh.fsdp=2"])
    assert result.metrics == pytest.approx(evaluate(home / "run", 10).metrics, rel=1e-5)
    assert "Rounding may differ" in result.warnings[0]


@pytest.mark.parametrize(
    ("recorded", "devices", "wanted"),
    [
        ({"data": 2, "fsdp": 2}, 8, (2, 2, 1)),
        ({"data": 8, "fsdp": 32}, 4, (1, 4, 1)),
        ({"data": 6, "fsdp": 1}, 4, (3, 1, 1)),
        ({"data": 4, "fsdp": 4, "tensor": 2}, 7, (1, 2, 2)),
        ({"data": 4, "fsdp": 4, "tensor": 8}, 1, (1, 1, 1)),
    ],
)
def test_a_large_mesh_is_cut_to_the_devices_at_hand(recorded, devices, wanted):
    sizes = model.fitted_mesh(recorded, devices)
    assert (sizes["data"], sizes["fsdp"], sizes["tensor"]) == wanted


def test_latest_moves_on_when_it_is_pruned_and_a_number_is_refused(home, monkeypatch):
    run, restore = home / "run", read.restore
    doomed = [run / "checkpoints/21", run / "checkpoints/7"]

    def pruned_first(path, *arguments):
        if path in doomed:
            shutil.rmtree(path)
        return restore(path, *arguments)

    monkeypatch.setattr(read, "restore", pruned_first)
    assert evaluate(run).step == 20
    with pytest.raises(jr.Refused, match="has no step 7"):
        evaluate(run, 7)


def test_damaged_weights_are_not_evaluated(home):
    for file in (home / "run/checkpoints/21").glob("state/**/d/*"):
        for at in np.arange(0.05, 1, 0.05):
            flip_a_bit(file, at)
    with pytest.raises(Damaged, match="21 is damaged"):
        evaluate(home / "run")


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        (["train.ema_decay=0.9", "train.freeze=layers/0/*"], {"ema", "params"}),
        pytest.param(
            ["optimizer.name=schedule_free_adamw"], {"optimizer", "params"}, marks=pytest.mark.full
        ),
        pytest.param(["train.ema_decay=0.9"], {"ema"}, marks=pytest.mark.full),
        pytest.param(["train.lora.rank=2"], {"params"}, marks=pytest.mark.full),
        pytest.param(["train.precision=float16"], {"params"}, marks=pytest.mark.full),
    ],
)
def test_only_the_weights_that_the_run_evaluates_are_read(tmp_path, monkeypatch, overrides, parts):
    jr.train(mlp_config(tmp_path), ["train.epochs=1", *overrides])
    names, restore = [], read.restore

    def noted(path, saved, like, shardings):
        names.extend(like)
        return restore(path, saved, like, shardings)

    monkeypatch.setattr(read, "restore", noted)
    assert evaluate(tmp_path / "run").metrics == recorded(tmp_path / "run")[7]
    assert {name.split("/")[0] for name in names} == parts
    assert [name for name in names if "/nu/" in name] == []


@pytest.mark.full
def test_the_settings_are_those_of_the_attempt_that_evaluated_the_step(tmp_path):
    """The last attempt begins at step 7, and makes the evaluation that is still owed."""
    config, run = mlp_config(tmp_path) | {"checkpoint": {"keep_last": None}}, tmp_path / "run"
    train_until(3, config, "data.eval=null")
    with pytest.raises(Crash):
        _crash_in_the_evaluation(config)
    other = write_blobs(tmp_path / "other.npz", 29, seed=4)
    changes = ["train.precision=bfloat16", f"data.eval={other}"]
    jr.train(config, changes, allow_change=["train.precision"])
    first, *later = steps(run)
    assert later == [7, 14, 21]
    assert evaluate(run, 7).metrics == recorded(run)[7]
    # The first attempt had no evaluation data, so the latest one's is taken.
    assert evaluate(run, first).metrics == evaluate(run, first, on(other)).metrics


@pytest.mark.full
def test_a_tasks_own_pipeline_is_evaluated(run_dir):
    step = jr.train(task_config(run_dir)).step
    assert evaluate(run_dir).metrics == recorded(run_dir)[step]


@pytest.mark.full
@pytest.mark.process
def test_a_run_that_had_more_devices_than_there_are(train, run_dir):
    train("mesh.data=2", "mesh.fsdp=4", "checkpoint.keep_last=null", devices=8).ends(0)
    assert evaluate(run_dir).metrics == pytest.approx(recorded(run_dir)[21], rel=1e-5)
    assert "devices: 8 -> 4" in evaluate(run_dir, 20).warnings[0]


class Crash(Exception):
    pass


def _crash_in_the_evaluation(config):
    def crash(*_):
        raise Crash

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxresume.eval_sets.measure", crash)
        jr.train(config)


@pytest.mark.full
def test_an_adapted_model_needs_neither_its_base_nor_its_training_data(tmp_path):
    base = write_model(tmp_path / "base", qwen2_tensors())
    config = text_config(tmp_path, {"name": "llama"}, 2, init_from=base, train={"lora": {}})
    config["optimizer"] = {"learning_rate": 0.01}
    config["data"]["train"] = str(shutil.copy(TEXT, tmp_path / "train.txt"))
    (tmp_path / "eval.txt").write_text("Some text that was held out. " * 9)
    jr.train(config, [f"data.eval={tmp_path}/eval.txt", "mesh.tensor=2"])
    shutil.rmtree(base)
    (tmp_path / "train.txt").unlink()
    assert evaluate(tmp_path / "run").metrics == recorded(tmp_path / "run")[2]


@pytest.mark.full
@pytest.mark.process
def test_beside_a_live_run_that_prunes_all_the_time(tmp_path, processes):
    config, run = mlp_config(tmp_path), tmp_path / "run"
    config["optimizer"]["schedule"] = "constant"
    config |= {"train": {"epochs": 100_000}, "checkpoint": {"keep_last": 5}}
    live = processes.train(write_config(tmp_path, config)).until(lambda: steps(run))
    result = json.loads(processes.jaxresume("eval", run, "--json").ends(0).out)
    live.until(lambda: steps(run)[-1] > result["step"]).send(15).ends(75)
    assert result["metrics"] == recorded(run)[result["step"]]
