"""Every reader sees the whole state of a run that stores its frozen leaves once."""

import os
import shutil

import jax
import orbax.checkpoint.experimental.v1 as ocp
import pytest
import safetensors.numpy

import jaxresume as jr
from jaxresume.checkpoint import zarr_io
from jaxresume.checkpoint.folder import Folder
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.cli import checkpoint_tables as tables
from jaxresume.run.checkpoints import Pruned, checkpoints
from jaxresume.storage import files
from jaxresume.tools.compare import compare
from jaxresume.tools.diff import diff
from jaxresume.tools.export import export
from jaxresume.tools.fork import fork
from jaxresume.tools.inspect import inspect
from jaxresume.tools.status import status
from jaxresume.tools.verify import verify
from tests.support.frozen_loop import BASE_BYTES, copies, expected, loop, make_state
from tests.support.loops import make_stream
from tests.support.runs import bits, flip_a_bit, largest_file, on_disk


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    loop(folder / "frozen", stop_at=5)
    loop(folder / "plain", stop_at=5, frozen=None, every_steps=None)
    return folder


@pytest.fixture
def run(made, run_dir):
    """A run with checkpoints 4 and 5, in another place than where it was made."""
    return shutil.copytree(made / "frozen", run_dir)


def test_restore_export_and_init_from(run, tmp_path):
    whole = expected(5)
    assert bits(jr.restore(run)) == bits(whole)
    assert bits(jr.restore(run, only="base/rows")) == bits(whole["base"]["rows"])
    placed = jr.restore(run / "checkpoints/5", only="base", like=whole["base"])
    assert placed["rows"].sharding == whole["base"]["rows"].sharding
    export(run, tmp_path / "all.safetensors")
    assert bits(safetensors.numpy.load_file(tmp_path / "all.safetensors")) == bits(whole)
    with jr.Run(tmp_path / "next", make_state(1), make_stream(), init_from=run) as seeded:
        assert bits(seeded.state) == bits(whole)


def test_no_export_overwrites_the_arrays_of_the_copy_or_of_another_step(run, tmp_path):
    (tmp_path / "link").symlink_to(*copies(run))
    before = on_disk(run)
    for folder in (*copies(run), tmp_path / "link", run / "checkpoints/4"):
        with pytest.raises(jr.Refused, match="a run's own"):
            export(run, folder / "state", overwrite=True)
    assert on_disk(run) == before


def test_diff_inspect_compare_and_status_match_a_run_with_whole_checkpoints(made, run):
    result = diff(run, made / "plain")
    assert (result.leaves, result.differences) == (3, [])
    assert [each.name for each in diff(run, run, 4, 5).differences] == ["adapter"]
    ours, plain = (inspect(path, statistics=True) for path in (run, made / "plain"))
    assert [x.statistics for x in ours.leaves] == [x.statistics for x in plain.leaves]
    assert (ours.bytes, [x.frozen for x in ours.leaves]) == (plain.bytes, [False, True, True])
    assert compare(run, made / "plain").identical
    assert (status(run).checkpoint_step, status(run).checkpoint_age > 0) == (5, True)


def test_the_sizes_add_up_to_what_is_on_the_disk(run):
    def size(folder):
        return sum(
            x.stat().st_size for x in folder.rglob("*") if x.is_file() and x.name != "manifest.json"
        )

    (copy,), rows = copies(run), checkpoints(run)
    assert sum(row.bytes for row in rows) == size(run / "checkpoints") < BASE_BYTES / 4
    assert {(row.frozen, row.frozen_bytes) for row in rows} == {(str(copy), size(copy))}
    assert "of frozen leaves, stored once" in [*tables.checkpoints(rows)][-1]
    shutil.rmtree(copy)
    assert all("which is missing" in row.problem for row in checkpoints(run))


def test_verify_reads_the_copy_once_and_holds_its_damage_against_each_step(run, monkeypatch):
    read, pieces, (copy,) = [], zarr_io.Stored.pieces, copies(run)
    monkeypatch.setattr(zarr_io.Stored, "pieces", lambda x: read.append(x.path) or pieces(x))
    result = verify(run)
    assert sorted(path.parent.name for path in read) == sorted(["4", "5", copy.name, copy.name])
    assert (result.ok, [x.leaves for x in result.checkpoints]) == (True, [3, 3])
    assert f"{copy}: OK, its files and " in next(tables.verification(result))
    flip_a_bit(largest_file(copy))
    result = verify(run)
    assert [problem.leaf for problem in result.frozen[0].problems] == ["base/rows"]
    assert [result.ok, *(not x.problems for x in result.checkpoints)] == [False] * 3
    assert not verify(copy).ok
    with pytest.raises(Damaged, match=f"frozen copy {copy}, base/rows does not match.*init_from"):
        jr.restore(run)
    with pytest.raises(jr.Refused, match=r"is incomplete.*base/rows"):
        fork(run, run.parent / "fork", 5)
    assert not (run.parent / "fork").exists()


def test_a_copy_under_anothers_name_is_not_believed(run, tmp_path):
    loop(tmp_path / "other", seed=1, stop_at=1)
    (copy,) = copies(run)
    shutil.rmtree(copy)
    shutil.copytree(*copies(tmp_path / "other"), copy)
    assert not verify(run).ok
    with pytest.raises(Damaged, match="not those of the copy"):
        inspect(run)


def test_a_fork_stands_alone_and_one_that_was_cut_short_is_made_again(run, tmp_path):
    before = on_disk(run)
    fork(run, tmp_path / "fork", 4)
    shutil.rmtree(tmp_path / "fork/checkpoints/4")
    fork(run, tmp_path / "fork", 4)
    assert on_disk(run) == before
    shutil.rmtree(run)
    assert bits(loop(tmp_path / "fork", seed=1).state) == bits(expected())


def test_links_to_a_step_and_from_it(run, tmp_path):
    (tmp_path / "disk").mkdir()
    shutil.move(run / "checkpoints/5", tmp_path / "disk/5")
    (run / "checkpoints/5").symlink_to(tmp_path / "disk/5")
    (tmp_path / "best").symlink_to(f"{run.name}/checkpoints/5/")
    (tmp_path / "steps").symlink_to(run / "checkpoints")
    for path in (run, tmp_path / "best", tmp_path / "steps", tmp_path / "steps/5"):
        assert bits(jr.restore(path)) == bits(expected(5)), path


@pytest.mark.full
def test_a_run_of_links_to_anothers_steps_gets_a_copy_of_its_own(run, tmp_path):
    other = shutil.copytree(
        run, tmp_path / "other", ignore=shutil.ignore_patterns("frozen", "[45]")
    )
    (other / "checkpoints/5").symlink_to(run / "checkpoints/5")
    loop(other, seed=1)
    shutil.rmtree(run)
    assert bits(jr.restore(other)) == bits(expected())


def test_a_step_that_was_copied_alone_says_what_is_missing(run, tmp_path):
    alone, (copy,) = shutil.copytree(run / "checkpoints/5", tmp_path / "away/5"), copies(run)
    message = f"away/frozen/{copy.name}, which is missing.*copy the run's frozen/.*jaxresume fork"
    for read in (jr.restore, inspect, lambda path: export(path, tmp_path / "out.npz")):
        with pytest.raises(Damaged, match=message):
            read(alone)
    with pytest.raises(jr.Refused, match=message):
        loop(tmp_path / "next", init_from=alone)
    assert "which is missing" in verify(alone).checkpoints[0].problems[0].what
    assert bits(jr.restore(alone, only="adapter")) == bits(expected(5)["adapter"])
    shutil.copytree(run / "frozen", tmp_path / "away/frozen")
    assert bits(jr.restore(alone)) == bits(jr.restore(alone.parent)) == bits(expected(5))


def test_a_copy_that_is_pruned_under_a_reader_is_not_called_damaged(run, monkeypatch):
    pieces, (copy,) = zarr_io.Stored.pieces, copies(run)

    def prune_first(stored):
        if stored.path.parent.name == copy.name and os.path.exists(copy):
            Folder(files.resolve(run / "checkpoints")).delete(5)
            Folder(files.resolve(run / "frozen")).delete(copy.name)
        return pieces(stored)

    monkeypatch.setattr(zarr_io.Stored, "pieces", prune_first)
    monkeypatch.setattr("jaxresume.run.checkpoints._TRIES", 1)
    with pytest.raises(Pruned):
        jr.restore(run, 5)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_stock_orbax_loads_the_two_halves(run):
    step, (copy,) = ocp.load_checkpointables(run / "checkpoints/5")["state"], copies(run)
    frozen = ocp.load_checkpointables(copy)["state"]
    assert (step["base"], frozen["adapter"]) == ({"rows": None, "whole": None}, None)
    whole = jax.tree.map(
        lambda a, b: b if a is None else a, step, frozen, is_leaf=lambda x: x is None
    )
    assert bits(whole) == bits(expected(5))
