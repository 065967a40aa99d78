import pytest

import jaxresume as jr
from jaxresume.config.load import load

CLEAN = """\
run_dir: runs/a
task: {name: mlp, hidden: [8]}
data:
  train: train.npz
  batch_size: 128
train:
  steps: 10000
optimizer:
  learning_rate: 0.001
checkpoint:
  every: 5m
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *overrides):
        path = tmp_path / "my é config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, overrides)

    return read


def test_the_clean_config(read):
    config = read(CLEAN)
    assert (config.train.steps, config.checkpoint.every) == (10_000, 300)
    assert (config.optimizer.learning_rate, config.task.model_extra) == (0.001, {"hidden": [8]})


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3").replace("10000", "10_000").replace("5m", "5 min"),
        CLEAN.replace("10000", "1e4").replace("5m", "300"),
        CLEAN.replace("128", "'128'") + "eval:\n  # every_steps: 5\ninit_from: ~\n",
        "---\n" + CLEAN.replace("  batch_size: 128", "  <<: {batch_size: 128}\n  shuffle: yes"),
    ],
)
def test_a_config_as_people_save_it_reads_as_the_clean_one(read, content):
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize("name", ["007", "2026-01-02", "1e3", "true", "~/my é runs/a"])
def test_paths_stay_as_typed(read, name):
    assert read(CLEAN.replace("runs/a", name)).run_dir == name
    assert read(CLEAN, f"run_dir={name}").run_dir == name


def test_overrides(read):
    overrides = ["train.steps=null", "train.epochs=5", "task.hidden=[1, 2]", "eval.every_steps=1e3"]
    config = read(CLEAN, *overrides, "data.train=[a-c]*: #1.txt", "optimizer.eps=1e-6")
    assert (config.train.steps, config.train.epochs, config.eval.every_steps) == (None, 5, 1000)
    assert (config.task.model_extra, config.data.train) == ({"hidden": [1, 2]}, "[a-c]*: #1.txt")
    assert config.optimizer.model_extra == {"eps": 1e-6}


def test_null_removes_an_evaluation_set_and_an_unknown_name_gets_a_warning(read, caplog):
    text = CLEAN + "eval: {sets: {web: web.txt, 2024: old.txt}}"
    assert read(text, "eval.sets.web=null", "eval.sets.2024=null").eval.sets == {}
    assert not caplog.text
    assert set(read(text, "eval.sets.wbe=null").eval.sets) == {"web", "2024"}
    assert "eval.sets.wbe=null has no effect" in caplog.text
    assert "Did you mean web?" in caplog.text


def test_a_mapping_is_left_as_it_was(read):
    mapping = read(CLEAN).model_dump()
    assert load(mapping, ["train.steps=1"]).train.steps == 1
    assert load(mapping) == read(CLEAN)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("batch_size", "batchsize", r"line 5: unknown key data\.batchsize.*mean data\.batch_size"),
        ("checkpoint:", "checkpoints:", "line 10.*Did you mean checkpoint"),
        ("  steps:", "  learning_rate:", r"Did you mean optimizer\.learning_rate"),
        ("train:\n  steps", "train.steps", "indented under"),
        ("128", "0", r"line 5: data\.batch_size must be greater"),
        ("128", "true", "must be a number"),
        ("10000", "10,000", "line 7.*integer.*10,000"),
        ("0.001", "0,001", "line 9.*number"),
        ("5m", "5 fortnights", "line 11.*duration"),
        ("  steps: 10000", "  precision: float16", "needs a limit"),
        ("  steps: 10000", "  steps: 1\n  microbatch_size: 48", "must divide"),
        ("  steps: 10000", "  steps: 1\n  steps: 2", "line 8.*duplicate key"),
        ("  steps: 10000", "\tsteps: 1", "line 7.*not tabs"),
        ("run_dir: runs/a\n", "", "run_dir is missing"),
        ("{name: mlp, hidden: [8]}", "mlp", "task must be a section"),
        ("[8]", "!!python/object/apply:os.getpid []", "line 2.*not allowed"),
        ("5m", "5m\x00", "line 11"),
        (CLEAN, "", "is empty"),
        (CLEAN, "just words", "key: value"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, before, after, message):
    with pytest.raises(jr.Refused, match=message):
        read(CLEAN.replace(before, after))


def test_other_encodings_and_missing_files_and_bad_overrides(read, tmp_path):
    with pytest.raises(jr.Refused, match="line 4: this is not UTF-8"):
        read(CLEAN.replace("train.npz", "é.npz").encode("latin-1"))
    with pytest.raises(jr.Refused, match="No such file"):
        load(tmp_path / "absent.yaml")
    wrong = {"epochs": "key=value", "epochs=5": r"train\.epochs", "run_dir.x=1": "not a section"}
    for override, message in wrong.items():
        with pytest.raises(jr.Refused, match=message):
            read(CLEAN, override)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    "content",
    [BOMB, CHAIN, "a: &a [*a, *a]", "a: " + "[" * 100_000, CLEAN + "#" * 10**7],
    ids=["bomb", "chain", "cycle", "deep", "large"],
)
def test_a_hostile_config_is_refused_at_a_stated_limit(read, content):
    with pytest.raises(jr.Refused, match=r"the limit is \d+"):
        read(content)


def test_a_no_break_space_is_named(tmp_path):
    (tmp_path / "a.yaml").write_text("run_dir:\u00a0a\ntask: {name: mlp}\n")
    with pytest.raises(jr.Refused, match="Line 1 has a no-break space"):
        load(tmp_path / "a.yaml")


def test_a_word_for_a_number_is_refused_in_one_plain_sentence():
    config = {"run_dir": "run", "task": {"name": "mlp"}, "data": {"batch_size": "two"}}
    with pytest.raises(jr.Refused, match=r"data\.batch_size must be a valid integer, not 'two'\."):
        load(config)
