import json
import re
import signal

import pytest
from ruamel.yaml import YAML

import jaxresume as jr
from jaxresume.tools.fork import fork
from jaxresume.tools.status import status
from tests.docs import markdown
from tests.support.configs import mlp_config, write_config
from tests.support.runs import lines, saved_state

PAGE = "docs/reference/monitoring.md"
pytestmark = [pytest.mark.process, pytest.mark.full]


def undescribed(printed):
    return set(printed) - set(markdown.code_spans(PAGE))


def test_a_run_is_killed_preempted_stopped_and_finished(reader):
    run, config = reader.folder / "runs/demo", mlp_config(reader.folder, records=20_000)
    config |= {"run_dir": "runs/demo", "checkpoint": {"every": "10m", "every_epochs": None}}
    write_config(reader.folder, config | {"train": {"steps": 10**7}, "optimizer": {}})

    def train_past(step):
        training = reader.start("jaxresume train config.yaml")
        return training.until(lambda: (run / "run.json").exists() and status(run).step > step + 5)

    training = train_past(0)
    draft = run / "attempts/1/requests/draft"
    reader.save('"action": "save"', draft)
    draft.rename(draft.with_name("mine.json"))
    training.until(lambda: any(x.get("requests") == ["mine"] for x in lines(run, "saves")))
    training.until(lambda: (now := status(run)).step > now.checkpoint_step + 5)
    training.send(signal.SIGKILL).ends(-signal.SIGKILL)
    train_past(status(run).step).send(signal.SIGTERM).ends(75)
    training = train_past(status(run).step)
    reader.run("jaxresume save runs/demo")
    training.ends(3)
    end = status(run).step + 5
    reader.start(f"jaxresume train config.yaml train.steps={end}").ends(0)

    reader.run("jaxresume status runs/demo")
    printed = json.loads(reader.start("jaxresume status runs/demo --json").ends(0).out)
    for described in (printed, printed["interval"], printed["goodput"], printed["attempts"][0]):
        assert undescribed(described) == set()
    assert reader.python("import status").out.startswith(f"finished {end} 0.")
    reader.run("jaxresume report runs/demo")
    assert "demo: finished" in (reader.folder / "report.html").read_text()


def test_several_runs_side_by_side(reader):
    config, runs = mlp_config(reader.folder), reader.folder / "runs"
    jr.train(config, [f"run_dir={runs}/base"])
    jr.train(config, [f"run_dir={runs}/fast", "optimizer.learning_rate=0.03"])
    fork(runs / "base", runs / "retry", 14)
    reader.run("jaxresume runs runs/")
    assert (
        undescribed(json.loads(reader.start("jaxresume runs runs --json").ends(0).out)[0]) == set()
    )
    reader.run("--out study.html")
    assert "<h1>2 runs</h1>" in (reader.folder / "two.html").read_text()
    assert "<h1>3 runs</h1>" in (reader.folder / "study.html").read_text()


def test_trackers_a_profile_and_an_average(reader):
    config = mlp_config(reader.folder) | {"train": {"steps": 105}}
    reader.save("def track(run)", "my_tracker.py")
    config = YAML(typ="safe").load(reader.configure("tensorboard: true", config))
    config = YAML(typ="safe").load(reader.configure("my_tracker.py:track", config))
    config = YAML(typ="safe").load(reader.configure("profile_at: 100", config))
    reader.configure("ema_decay", config)
    done, run = reader.start("jaxresume train config.yaml").ends(0), reader.folder / "run"
    assert re.match(r"run \w+ starts after step 0\n1 \{'train/loss': ", done.out)
    assert all(tag in done.out for tag in ("'eval/loss'", "'speed/examples_per_second'"))
    assert b"train/loss" in next(run.glob("tensorboard/events.*")).read_bytes()
    assert "the profile of steps 100-104" in done.err
    assert list(run.glob("tensorboard/**/*trace.json.gz"))
    assert "ema" in saved_state(run)
