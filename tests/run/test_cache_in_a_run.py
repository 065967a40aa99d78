"""The compilation cache in a run's directory, and the programs that a resume loads ahead."""

import contextlib
import json
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache

import jaxresume as jr
from jaxresume.run.resume import compiled, preloading
from jaxresume.storage import program_cache
from jaxresume.storage.program_cache import ProgramCache
from jaxresume.tools.fork import fork
from jaxresume.tools.verify import verify
from tests.run.test_compiled import compute
from tests.support.bucket import until
from tests.support.configs import mlp_config, write_config
from tests.support.loops import make_stream


@contextlib.contextmanager
def cache_at(place):
    wanted = {
        "jax_compilation_cache_dir": str(place),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in wanted}
    try:
        for name, value in wanted.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


def launch(run_dir, steps, factor=2, before_the_step=lambda: None):
    """With new functions each time, so only the persistent cache can know them."""

    def make():
        return {"w": jnp.ones(4)}

    def scale(state):
        return {"w": state["w"] * factor}

    step = jax.jit(scale)
    with jr.Run(run_dir, jax.jit(make), make_stream(), steps=steps) as run:
        before_the_step()
        for _ in run:
            run.state = step(run.state)
    return float(np.asarray(run.state["w"])[0])


@pytest.fixture
def loads(monkeypatch):
    """The programs that were found in the cache, each with whether it was loaded ahead."""
    found, load = [], compilation_cache.get_executable_and_time

    def noted(key, *arguments):
        loaded = load(key, *arguments)
        if loaded[0] is not None and key.startswith(("jit_scale", "jit_make")):
            is_ahead = threading.current_thread().name == "jaxresume-preload"
            found.append((key.partition("-")[0], is_ahead))
        return loaded

    monkeypatch.setattr(compilation_cache, "get_executable_and_time", noted)
    monkeypatch.setattr(preloading, "_load", noted)
    monkeypatch.setattr(preloading, "_LARGE_SECONDS", 0)
    monkeypatch.setattr(preloading, "_MOST_PROGRAMS", 100)
    return found


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("folder", ["run/compilation-cache", "elsewhere"])
def test_a_resume_loads_the_step_ahead_and_uses_it_only_if_unchanged(tmp_path, loads, folder):
    run_dir, ahead = tmp_path / "run", [("jit_scale", True)]

    def resume(steps, factor):
        loads.clear()
        return launch(run_dir, steps, factor, lambda: until(lambda: loads))

    with cache_at(tmp_path / folder):
        assert launch(run_dir, 1) == 2
        assert (resume(2, factor=2), loads) == (4, ahead)
        assert (resume(3, factor=5), loads) == (20, ahead)
        assert (resume(4, factor=5), loads) == (100, ahead)


@pytest.mark.filterwarnings("error")
def test_a_list_that_cannot_be_read_or_written_costs_only_the_loading_ahead(tmp_path, loads):
    with cache_at(tmp_path / "cache"):
        launch(tmp_path / "run", 1)
        (listed,) = tmp_path.glob("cache/jaxresume_programs-*")
        listed.unlink()
        listed.mkdir()
        assert launch(tmp_path / "run", 2) == 4
    assert loads == [("jit_scale", False)]


def test_a_cache_that_comes_first_is_no_part_of_the_run(tmp_path, caplog):
    run_dir, forked = tmp_path / "run", tmp_path / "fork"
    with cache_at(run_dir / "compilation-cache"):
        with compiled.checked_cache():
            compute()
        assert os.listdir(run_dir) == ["compilation-cache"]
        launch(run_dir, 1)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert verify(run_dir).ok
    fork(run_dir, forked, step=1)
    assert not (forked / "compilation-cache").exists()


def test_code_for_another_processor_is_not_run(tmp_path, monkeypatch):
    def hits():
        with compiled.checked_cache():
            return [compute(), compute()]

    with cache_at(tmp_path / "compilation-cache"):
        assert hits() == [False, True]
        monkeypatch.setattr(compiled, "_ABOUT_THE_PROCESSOR", ("model name",))
        assert hits() == [False, True]
        assert hits() == [True, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "place", ["{}/file/compilation-cache", "{}/file/xla", "{}/no://scheme/compilation-cache"]
)
def test_a_cache_that_cannot_be_used_costs_one_warning(tmp_path, caplog, place):
    (tmp_path / "file").touch()
    with cache_at(place.format(tmp_path)):
        assert launch(tmp_path / "run", 2) == 4
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert f"the compilation cache {place.format(tmp_path)}" in warning


@pytest.mark.parametrize("is_in_a_run", [True, False])
def test_the_entries_that_were_used_longest_ago_make_room(tmp_path, monkeypatch, is_in_a_run):
    monkeypatch.setattr(program_cache, "_LIMIT_IN_A_RUN", 350)
    folder = tmp_path / "compilation-cache"
    if is_in_a_run:
        (tmp_path / "run.json").touch()
    for age, key in enumerate("abc"):
        ProgramCache(str(folder), None).put(key, bytes(100))
        os.utime(folder / f"{key}-cache", (1000 - age,) * 2)
    (folder / "notes").write_bytes(bytes(1000))
    assert ProgramCache(str(folder), None).get("c")
    ProgramCache(str(folder), None).put("d", bytes(100))
    left = "acd" if is_in_a_run else "abcd"
    assert sorted(os.listdir(folder)) == [*(f"{key}-cache" for key in left), "notes"]
    small = ProgramCache(str(folder), 50)  # JAX's own option sets this, wherever the cache is.
    assert small.get("a")
    small.put("e", bytes(100))
    assert sorted(os.listdir(folder)) == ["a-cache", "e-cache", "notes"]


def test_small_programs_are_kept_unless_the_user_says_otherwise(monkeypatch):
    name = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[name]
    monkeypatch.delenv(name.upper())
    try:
        for given, used in ((1.0, 0), (0.5, 0.5)):
            jax.config.update(name, given)
            with compiled.checked_cache():
                compiled.keep_small_programs()
                assert jax.config.values[name] == used
            assert jax.config.values[name] == given
    finally:
        jax.config.update(name, before)


WATCH = """
import json, sys
from jaxresume.cli.main import app

def watch(event, arguments):
    if event == "open" and "/compilation-cache/" in str(arguments[0]):
        print("OPENED", arguments[0])

sys.addaudithook(watch)
for command in json.loads(sys.argv[1]):
    assert not app(command, standalone_mode=False), command
"""


@pytest.mark.full
@pytest.mark.process
def test_nothing_opens_the_cache_of_a_run_unasked(tmp_path, processes):
    config, run = write_config(tmp_path, mlp_config(tmp_path)), str(tmp_path / "run")

    def opens(*commands, **env):
        env["XDG_CACHE_HOME"] = str(tmp_path / "home")
        return "OPENED" in processes.python("-c", WATCH, json.dumps(commands), env=env).ends(0).out

    train = ["train", config, "optimizer.decay_steps=9"]
    assert opens([*train, "train.steps=2"], JAX_COMPILATION_CACHE_DIR=f"{run}/compilation-cache")
    assert not opens(
        *([name, run] for name in ("status", "inspect", "verify", "history")),
        ["report", run, "--out", str(tmp_path / "report.html")],
        ["restore", run, "--out", str(tmp_path / "weights.npz")],
        ["compare", run, run],
        ["fork", run, str(tmp_path / "fork"), "--step", "2"],
        [*train, "train.steps=4"],
    )
