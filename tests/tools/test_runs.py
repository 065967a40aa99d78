import json
import shutil

import pytest

import jaxresume as jr
from jaxresume.checkpoint.facts import Conditions
from jaxresume.cli import runs_table
from jaxresume.config import arguments
from jaxresume.config.load import load
from jaxresume.config.settings import BEFORE_THE_KEY, settings
from jaxresume.run.directory.attempts import Attempt, RunDirectory
from jaxresume.run.directory.history import History
from jaxresume.tasks.find import BUILT_IN
from jaxresume.tools.fork import fork
from jaxresume.tools.requests import save, stop
from jaxresume.tools.runs import runs, table
from jaxresume.tools.runs.finding import short_names
from jaxresume.tools.runs.reading import Best, Evaluated
from jaxresume.tools.runs.settings import LATER_ARGUMENTS, differing, recorded_by
from jaxresume.tools.status import status
from tests.support.loops import loop, make_stream
from tests.support.runs import ROOT, on_disk
from tests.tools.live import beside_a_run
from tests.tools.studies import scores

FIXTURES = ROOT / "tests/fixtures"


def by_name(*paths):
    return {row.name: row for row in runs(paths)}


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def test_each_kind_of_run_has_its_row_and_nothing_is_written(study):
    before, rows = on_disk(study), by_name(study)
    assert on_disk(study) == before
    assert {name: (table.state(x), x.step, x.last_step) for name, x in rows.items()} == {
        "base": ("finished", 9, 9),
        "diverged": ("diverged", 5, 9),
        "early": ("finished early", 6, 6),
        "fork": ("forked", 6, 9),
        "killed": ("killed", 7, 9),
        "no-step": ("failed", 0, 9),
    }
    assert [row.problems for row in rows.values()] == [[]] * 6
    assert rows["killed"].goodput == status(study / "killed").goodput
    assert rows["base"].best == Best(6, {"loss": 1.0, "code/loss": 2.0}, "loss", "min", 1.0)
    assert rows["base"].last == Evaluated(9, {"loss": None, "code/loss": None})
    assert (rows["early"].best.metric, rows["early"].best.value) == ("code/loss", 4.0)
    assert (rows["fork"].best.step, rows["no-step"].best, rows["no-step"].last) == (6, None, None)
    assert [row.settings for row in rows.values()] == [
        {"lr": lr} for lr in (0.1, 9, 0.2, 0.1, 0.3, 0.1)
    ]


def test_a_live_run_is_read_as_it_goes_on(run_dir):
    def ask():
        save(run_dir)
        return runs(run_dir.parent), stop(run_dir)

    options = {"evaluate": lambda _: {"loss": 0.5}, "eval_every_steps": 1}
    ((live,), _), _ = beside_a_run(run_dir, ask, **options)
    assert (table.state(live), live.best.step, live.problems) == ("alive", 1, [])
    assert table.state(runs(run_dir)[0]) == "stopped"


def test_a_ramp_is_one_setting(study):
    loop(study / "ramp", make_stream(batch_ramp={1: 8, 3: 4}), settings={"lr": 0.1})
    assert table.settings(runs([study / "base", study / "ramp"])) == [
        ("data.batch_ramp", ["-", "{1: 8, 3: 4}"])
    ]


def test_a_superseded_evaluation_is_not_the_best(run_dir):
    options = {"eval_every_steps": 2, "every_steps": 3, "every_epochs": None}
    loop(run_dir, crash_at=6, evaluate=scores({2: 5, 4: 0}), **options)
    assert runs(run_dir)[0].best.step == 4
    loop(run_dir, evaluate=scores({4: 7, 6: 3, 8: 3, 9: 4}), **options)
    assert (runs(run_dir)[0].best.step, runs(run_dir)[0].last.step) == (6, 9)


def test_a_fork_tells_where_it_came_from_and_what_it_changed(study):
    fork(study / "base", study / "skips", 6, ["8:8"])
    loop(study / "fork", settings={"lr": 0.05}, allow_change=["lr"])
    assert list(table.notes(runs(study))) == [
        "fork: forked from base at step 6",
        "fork: lr 0.1 -> 0.05 after step 6",
        "skips: forked from base at step 6, without the batches of steps 8-8",
    ]


def test_runs_are_found_at_any_depth_once_and_in_the_order_of_their_numbers(tmp_path):
    names = ["a/lr-3e-4/run", "a/lr-0.02/run", "a/lr-0.1/run", "seed-2", "seed-10"]
    for name in [*names, ".hidden", "seed-2/inner"]:
        (tmp_path / name).mkdir(parents=True)
        RunDirectory(tmp_path / name).create()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "notes.txt").touch()
    found = runs([tmp_path, tmp_path / "a/loop/seed-2"])
    assert [row.run for row in found] == [str(tmp_path / name) for name in names]
    assert [row.name for row in found] == [name.removeprefix("a/") for name in names]
    assert {(x.state, x.step, len(x.settings), len(x.problems)) for x in found} == {
        ("stopped", 0, 0, 0)
    }
    assert short_names(["gs://x/run", "s3://x/run"]) == ["gs://x/run", "s3://x/run"]
    for nothing in ([tmp_path / "typo"], [tmp_path / "notes.txt"], []):
        with pytest.raises(jr.Refused, match=r"There is no run|Give at least one"):
            runs(nothing)


@pytest.mark.parametrize(
    ("file", "content", "state", "problem"),
    [
        ("run.json", "{", "finished, damaged", "run.json is damaged"),
        ("run.json", '{"format": 40}', "unreadable", "Upgrade jaxresume"),
        ("run.json", '{"format": 1, "forked_from": 5}', "unreadable", "not as jaxresume wrote"),
        ("attempts/1/attempt.json", "{", "finished, damaged", "attempt.json is damaged"),
        ("attempts/1/history/0.jsonl", "", "finished, damaged", "lacks steps 1-9"),
        ("checkpoints/9/manifest.json", "{", "finished, damaged", "Checkpoint 9 is damaged"),
    ],
)
def test_a_damaged_run_is_named_and_hides_no_other(study, caplog, file, content, state, problem):
    sound = by_name(study)
    (study / "base" / file).write_text(content)
    rows = by_name(study)
    damaged = rows.pop("base")
    assert table.state(damaged) == state
    assert problem in damaged.problems[0]
    assert caplog.messages == [f"base: {text}" for text in damaged.problems]
    assert list(rows.values()) == list(sound.values())[1:]


def test_evaluations_alone_are_those_of_the_rows_also_with_damage(study, tmp_path):
    released = shutil.copytree(FIXTURES / "format-1/run", tmp_path / "released")
    for run, damage in [
        (study / "fork", None),
        (released, None),
        (released, (b'{"step":7,"eval"', b'{"step":9,"eval"')),
        (study / "base", (b'"loss":1.0,', b'"loss":0.0,')),
    ]:
        for file in run.glob("attempts/*/history/*") if damage else ():
            file.write_bytes(file.read_bytes().replace(*damage))
        history = History(RunDirectory(run))
        in_rows = [(row.step, row.evaluation) for row in history.rows() if row.evaluation]
        assert [(one.step, one.evaluation) for one in history.evaluations()] == in_rows
        assert bool(runs(run)[0].problems) == bool(damage)
    assert runs(study / "base")[0].best.step == 3


def test_only_scores_on_the_latest_data_are_ranked(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1/run", tmp_path / "run")
    shutil.copytree(run / "attempts/2", run / "attempts/3")
    (run / "attempts/3/history/0.jsonl").write_text(
        '{"format": 1}\n{"step":10,"eval":{"loss":5}}\n'
    )
    record = run / "attempts/3/attempt.json"
    edit(record, lambda x: x.update(number=3, origin=2, step=9))
    assert runs(run)[0].best.step == 7
    edit(record, lambda x: x["config"]["data"].update(eval="other.npz"))
    assert runs(run)[0].best.step == 10


def released(name="format-1/run"):
    return RunDirectory(FIXTURES / name).latest()


def today(old, *overrides):
    """The attempt that the trainer would now record for the same config."""
    config = load(old.config, overrides)
    optimizer = {"b1": 0.9, "newer": 1} if config.optimizer.name == "adamw" else {"momentum": 0}
    task = arguments.defaults(BUILT_IN[config.task.name].make_task)
    now = settings(config, {"task": task, "optimizer": optimizer})
    return Attempt(1, 0, None, 0, 0, "", 1, Conditions(now.values), [], now.config)


def between(*attempts):
    found = differing([recorded_by(attempt) for attempt in attempts])
    return {key: [one[key] for one in found] for key in found[0]}


def test_a_key_that_an_older_run_had_by_default_is_no_difference():
    old, gpt = released(), released("gpt-0.1/saved")
    assert between(old, today(old, "run_dir=elsewhere")) == {}
    assert between(gpt, today(gpt), today(gpt, "task.loss=whole")) == {}
    assert between(gpt, today(gpt, "task.loss=pieces")) == {"task.loss": ["whole", "pieces"]}
    assert between(old, today(old, "train.strict=true")) == {"train.strict": [False, True]}
    assert between(old, today(old), today(old, "optimizer.newer=2")) == {
        "optimizer.newer": [1, 1, 2]
    }


def test_a_better_default_is_a_difference_only_where_it_has_an_effect():
    old = released()
    resumed = today(old, *(f"{key}={value}" for key, value in BEFORE_THE_KEY.items()))
    assert between(old, resumed, today(old)) == {}
    old.config["optimizer"]["name"] = "muon"
    old.config["train"] |= {"fixed_reduction": True, "microbatch_size": 4}
    assert between(old, today(old)) == {
        "optimizer.muon_hidden_only": [False, True],
        "train.reduction_version": [1, 2],
    }


def test_the_later_arguments_are_those_that_the_released_gpt_lacks():
    recorded = released("gpt-0.1/saved").conditions.settings
    now = {f"task.{key}": x for key, x in arguments.defaults(BUILT_IN["gpt"].make_task).items()}
    assert {key: x for key, x in now.items() if key not in recorded} == LATER_ARGUMENTS["gpt"]


def test_a_difference_does_not_bring_the_keys_that_follow_from_it(study):
    old, own_loop = released(), RunDirectory(study / "base").latest()
    assert between(old, today(old, "optimizer.name=sgd")) == {"optimizer.name": ["adamw", "sgd"]}
    assert between(old, own_loop) == {"data.batch_size": [16, 4], "task.name": ["mlp", None]}


def test_lists_and_mappings_as_settings():
    plain, rich = released(), released()
    rich.config["data"]["batch_ramp"] = {"1": 8, "11": 16}
    rich.config["eval"]["sets"] = {"code": "code.npz"}
    rich.config["optimizer"]["groups"] = [{"match": "embed", "name": None}]
    found = between(plain, rich)
    assert not any(before for before, _ in found.values())
    assert {key: now for key, (_, now) in found.items()} == {
        "data.batch_ramp": {"1": 8, "11": 16},
        "eval.sets.code": "code.npz",
        "optimizer.groups": [{"match": "embed", "name": None}],
    }


@pytest.mark.parametrize("width", [40, 80, 120])
def test_the_table_fits_the_terminal_and_drops_nothing(study, width):
    groups = [{"match": f"layers/{n}/" + "w" * 30 * n, "lr": None} for n in range(4)]
    edit(
        study / "base/attempts/1/attempt.json",
        lambda x: x["conditions"]["settings"].update(groups=groups),
    )
    (study / "early").rename(study / ("長い名前\x1b[2J" * 9))
    lines = list(runs_table.lines(runs(study), width))
    text = "\n".join(lines)
    assert max(len(line) + sum(ord(c) > 0x3000 for c in line) for line in lines) <= width
    assert "\x1b" not in text
    assert text.count("w") == 180
    assert [word in text for word in ("1 at 6", "not finite", "7/9", "{match:")] == [True] * 4


@pytest.mark.process
def test_the_command_imports_no_jax_and_its_exit_code_tells_of_damage(study, processes):
    command = ("-X", "importtime", "-m", "jaxresume", "runs", study, FIXTURES / "gpt-0.1")
    done = processes.python(*command, "--json").ends(0)
    assert "jax" not in {line.split("|")[-1].strip() for line in done.err.splitlines()}
    assert [row["step"] for row in json.loads(done.out)] == [9, 5, 6, 6, 7, 0, 4, 2]
    # The output is a pipe, so the width of the terminal around it does not count.
    done = processes.jaxresume("runs", study / "base", study / "typo", env={"COLUMNS": "40"})
    done = done.ends(1)
    assert [line.split()[:2] for line in done.out.splitlines()[1:]] == [
        ["base", "finished"],
        ["typo", "unreadable"],
    ]
    assert "typo: There is no run" in done.err
