"""Any path either works, or is refused before anything is written."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.experimental.compilation_cache import compilation_cache

import jaxresume as jr
from jaxresume.storage import paths
from jaxresume.tools.export import export
from jaxresume.tools.fork import fork
from jaxresume.tools.verify import verify
from tests.support import hosts, sharded_loop
from tests.support.configs import mlp_config
from tests.support.loops import loop, make_stream
from tests.support.runs import assert_same_run, bits, history, saved_state, steps

USABLE = [
    *["lr[0.1]", "[!a]", "[", "a*", "a?", "{a,b}", "${x}", "a b", " ", "100%", "%2F", "#1", "a:b"],
    *["c:", "'", '"', "a\nb", "-x", "a@2", "a|b", "é", "学習" * 40, "n" * 255, "...", ".a", "a~"],
    *["~nobody-at-all", "d", "checkpoints", "7", "x.orbax-checkpoint-tmp", "5.saving", "**"],
]
NOT_FOR_CHECKPOINTS = ["a\\b", "\\", "x.__lock", "logs:", os.fsdecode(b"caf\xe9")]
names = st.sampled_from(USABLE + NOT_FOR_CHECKPOINTS)
folders = st.lists(names, min_size=1, max_size=2).map("/".join)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    run = tmp_path_factory.mktemp("baseline") / "run"
    loop(run, make_stream(epochs=1))
    return run


@contextlib.contextmanager
def working_in(name):
    with tempfile.TemporaryDirectory() as root:
        os.makedirs(Path(root, name))
        with contextlib.chdir(Path(root, name)):
            yield Path(root)


def works(action, root):
    """False if it was refused, in which case it must have left no trace."""
    before = sorted(root.rglob("*"))
    try:
        action()
    except jr.Refused:
        assert sorted(root.rglob("*")) == before
        return False
    return True


def is_usable(*parts):
    return not any(name in NOT_FOR_CHECKPOINTS for part in parts for name in part.split("/"))


def check_run(run, baseline):
    assert verify(run).ok
    assert history(run) == history(baseline)
    # Stock Orbax refuses to read under a path with **.
    if "**" in os.path.abspath(run):
        run = shutil.copytree(run, tempfile.mkdtemp(dir=baseline.parent), dirs_exist_ok=True)
    assert_same_run(Path(run).absolute(), baseline)


def check_paths(baseline, cwd, run, data, forked, out):
    with working_in(cwd) as root:
        run, data, forked, out = f"r/{run}", f"x/{data}", f"f/{forked}", f"e/{out}"
        os.makedirs(data)
        np.save(f"{data}/id.npy", np.arange(10))

        def train(directory, **options):
            return loop(directory, jr.Stream(data, batch_size=4, epochs=1), **options)

        assert works(lambda: train(run, stop_at=2), root) == is_usable(cwd, run)
        if is_usable(cwd, run):
            assert len(train(run).seen) == 1
            check_run(run, baseline)
        else:
            train(run := root / "plain", stop_at=2)
        step = steps(run)[0]
        assert works(lambda: fork(run, forked, step), root) == is_usable(cwd, forked)
        if is_usable(cwd, forked):
            train(forked)
            check_run(forked, baseline)
        wanted = bits(jr.restore(run))
        if works(lambda: export(run, out), root):
            assert bits(jr.restore(out)) == wanted
        else:
            assert not is_usable(cwd, out) or Path(out).suffix
        export(run, f"n/{out}/w.npz")
        with np.load(f"n/{out}/w.npz") as file:
            assert bits(dict(file)) == wanted


@settings(max_examples=12)
@example(cwd="a", run="lr[0.1]", data="[!a]", forked="a*", out="学習" * 40)
@example(cwd="lr[0.1]", run="x.orbax-checkpoint-tmp", data="a", forked="checkpoints", out="d")
@example(cwd="a", run="a\\b", data="a\\b", forked="logs:", out="x.__lock")
@given(cwd=names, run=folders, data=folders, forked=folders, out=folders)
def test_run_data_fork_and_export_paths(baseline, cwd, run, data, forked, out):
    check_paths(baseline, cwd, run, data, forked, out)


@pytest.mark.full
@pytest.mark.parametrize("name", USABLE + NOT_FOR_CHECKPOINTS, ids=lambda name: ascii(name)[:20])
def test_each_name_in_each_place(baseline, name):
    check_paths(baseline, "a", name, name, name, name)
    check_paths(baseline, name, "a", "a", "a", "a")


def check_cache(name):
    was = jax.config.values["jax_compilation_cache_dir"]
    with working_in("a") as root, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / name))
        config = mlp_config(root, records=16)
        config |= {"run_dir": str(root / "lr[0.1]"), "train": {"steps": 1}}
        config["task"]["hidden"], config["data"]["eval"] = [], None
        try:
            jax.config.update("jax_compilation_cache_dir", None)
            jr.train(config)
        finally:
            jax.config.update("jax_compilation_cache_dir", was)
            compilation_cache.reset_cache()
        assert verify(root / "lr[0.1]").ok
        assert set(os.listdir(root)) <= {
            "a",
            "lr[0.1]",
            "train.npz",
            "eval.npz",
            name.split("/")[0],
        }


@settings(max_examples=1)
@example(name=os.fsdecode(b"lr[0.1]/caf\xe9"))
@given(name=folders)
def test_cache_paths(name):
    check_cache(name)


@pytest.mark.full
@pytest.mark.parametrize("name", USABLE + NOT_FOR_CHECKPOINTS, ids=lambda name: ascii(name)[:20])
def test_each_name_for_the_cache(name):
    check_cache(name)


@pytest.mark.parametrize("name", NOT_FOR_CHECKPOINTS, ids=ascii)
def test_a_run_that_was_moved_under_such_a_name_is_not_taken_for_damaged(baseline, tmp_path, name):
    run = shutil.copytree(baseline, tmp_path / name)
    for use in (verify, lambda run: loop(run, make_stream(epochs=1))):
        with pytest.raises(jr.Refused, match="a link to it"):
            use(run)
    assert not (run / "damaged").exists()
    (tmp_path / "link").symlink_to(run)
    loop(tmp_path / "link", make_stream(epochs=1))
    assert verify(tmp_path / "link").ok


def test_the_longest_path_that_is_taken_works(baseline, tmp_path):
    def of_length(length):
        text = f"{tmp_path}/" + ("n" * 199 + "/") * 30
        return text[: length - 1] + "x"

    loop(of_length(3967), make_stream(epochs=1))
    assert_same_run(of_length(3967), baseline)
    for path in (of_length(3968), of_length(5000), tmp_path / ("n" * 256), f"{tmp_path}/a\0"):
        assert not works(lambda path=path: loop(path), tmp_path)


def test_links_dots_and_the_home_folder_mean_what_they_do_to_the_shell(tmp_path, monkeypatch):
    (tmp_path / "disk/data").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "disk/data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "disk"))
    for given_path in ("link/../run", "~/run", f"/{tmp_path}/disk/run", "disk/data/../run/"):
        assert str(paths.resolve(given_path)) == f"{tmp_path}/disk/run"
    (tmp_path / "run").mkdir()  # Where version 0.1.0 put a run that was named so.
    assert str(paths.resolve("link/../run")) == f"{tmp_path}/run"
    (tmp_path / "disk/run").mkdir()
    with pytest.raises(jr.Refused, match="Both exist"):
        paths.resolve("link/../run")
    monkeypatch.chdir(tmp_path / "run")
    (tmp_path / "run").rmdir()
    with pytest.raises(jr.Refused, match="working directory has been deleted"):
        paths.resolve("a")


def test_a_link_does_not_let_a_fork_into_its_own_run(baseline, tmp_path):
    (tmp_path / "link").symlink_to(baseline)
    with pytest.raises(jr.Refused, match="lies in the old run"):
        fork(baseline, tmp_path / "link/checkpoints/9", 3)


@pytest.mark.process
def test_two_hosts_save_under_brackets_what_stock_orbax_opens(processes, loopback_only, tmp_path):
    run = tmp_path / "lr[0.1]"
    script = (2, "tests.support.sharded_loop", run, 0)
    hosts.start_script(processes, loopback_only, *script, devices=2).ends(0)
    assert (run / "checkpoints/8/state/ocdbt.process_1").is_dir()
    wanted = bits(sharded_loop.loop(tmp_path / "alone").state)
    assert bits(saved_state(run)) == bits(jr.restore(run)) == wanted
