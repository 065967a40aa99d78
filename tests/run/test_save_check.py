"""A save that Orbax calls good is committed only if it opens again."""

import os
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts
from orbax.checkpoint._src.serialization import ocdbt_utils

import jaxresume as jr
from jaxresume.checkpoint import draft_check, orbax_io, zarr_io
from jaxresume.checkpoint.reading import index
from jaxresume.storage.files import resolve
from tests.support import spoiled_saves as spoiled
from tests.support.loops import loop, make_stream
from tests.support.runs import assert_same_run, ending, steps

OPTIONS = {"every_steps": 2, "every_epochs": None, "keep_last": 1}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (spoiled.lose_the_merge, "manifest.ocdbt, the index of all arrays, is missing"),
        (spoiled.lose_a_chunk, "w lacks its chunk w/c/3"),
        (spoiled.lose_a_leaf, "count does not read"),
        (spoiled.change_a_type, r"count is float32\[\] instead of int32\[\]"),
        (spoiled.lose_a_file, "which holds values of w, is missing"),
        (spoiled.cut_a_file, "has 1500 bytes, and w needs"),
        (spoiled.lose_the_tree, "_METADATA is missing"),
        (spoiled.change_the_cursor, "does not hold the cursor"),
    ],
)
def test_a_later_save_that_does_not_open_commits_and_prunes_nothing(
    run_dir, monkeypatch, fault, message
):
    monkeypatch.setattr(orbax_io, "begin_save", spoiled.spoiling(fault, step=4))
    with pytest.raises(jr.SaveFailed, match=f"Could not save step 4: .*{message}"):
        loop(run_dir, **OPTIONS)
    assert os.listdir(run_dir / "checkpoints") == ["2"]
    assert ending(run_dir, 1)["outcome"] == "failed"


def test_a_merge_that_orbax_skips_fails_the_save(run_dir, monkeypatch):
    async def skip(*_, **__):
        pass

    monkeypatch.setattr(ocdbt_utils, "merge_ocdbt_per_process_files", skip)
    with pytest.raises(jr.SaveFailed, match="Could not save step 2"):
        loop(run_dir, **OPTIONS)
    assert steps(run_dir) == []


def test_each_attempts_first_save_is_read_back(tmp_path, run_dir, monkeypatch):
    loop(run_dir, stop_at=2, **OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(orbax_io, "begin_save", spoiled.spoiling(spoiled.flip_a_bit))
        with pytest.raises(jr.SaveFailed, match=r"step 4: .* w does not match its digest"):
            loop(run_dir, **OPTIONS)
    assert steps(run_dir) == [2]
    loop(run_dir, **OPTIONS)
    loop(tmp_path / "baseline", **OPTIONS)
    assert_same_run(run_dir, tmp_path / "baseline")


def test_a_state_of_large_leaves_is_read_back_too(run_dir, monkeypatch):
    monkeypatch.setattr(draft_check, "_SAMPLE_BYTES", 100)
    monkeypatch.setattr(orbax_io, "begin_save", spoiled.spoiling(spoiled.flip_a_bit))
    with pytest.raises(jr.SaveFailed, match="w does not match its digest"):
        loop(run_dir, **OPTIONS)


def test_the_sample_is_bounded_has_each_type_and_is_read_off_the_loops_thread(run_dir, monkeypatch):
    reads, begin_read = [], zarr_io.Stored.begin_read

    def noting(stored, region):
        reads.append((*stored.shape_and_dtype(), threading.current_thread()))
        return begin_read(stored, region)

    monkeypatch.setattr(zarr_io.Stored, "begin_read", noting)
    monkeypatch.setattr(draft_check, "_SAMPLE_BYTES", 1300)
    state = {"many": [np.ones(100, "f4")] * 30, "rare": np.ones(9, "i1"), "large": np.ones(999)}
    with jr.Run(run_dir, state, make_stream(), steps=2, every_steps=1) as run:
        for _ in run:
            run.state = {**run.state, "rare": run.state["rare"] + 1}
    assert sorted(shape for shape, _, _ in reads) == [(9,), (100,), (100,), (100,)]
    assert threading.main_thread() not in [thread for _, _, thread in reads]


@pytest.mark.parametrize("name", ["a/b", "a b:%41", "größe", "c", ""])
def test_a_sound_save_passes_whatever_its_leaves_are_called(run_dir, name):
    inner = {"c": jnp.zeros((8, 300)), "n": {3: [jnp.ones(2, jnp.int4)]}}
    state = {name: inner, "empty": jnp.ones(0)}
    with jr.Run(run_dir, state, make_stream(), steps=1) as run:
        for _ in run:
            run.state = {**run.state, "empty": jnp.zeros(0)}
    assert steps(run_dir) == [1]


def test_an_index_of_many_levels_is_read_whole(tmp_path):
    config = {"max_inline_value_bytes": 4, "max_decoded_node_bytes": 200}
    store = ts.KvStore.open({"driver": "ocdbt", "config": config, "base": f"file://{tmp_path}/"})
    values = {f"layers.{n}/c/0": bytes(n) for n in range(1, 30)}
    with ts.Transaction() as transaction:
        for key, value in values.items():
            store.result().with_transaction(transaction)[key] = value
    listed = index.read(resolve(tmp_path))
    assert {key: place is None for key, place in listed.items()} == {
        key: len(value) <= 4 for key, value in values.items()
    }
    assert all((tmp_path / x.file).stat().st_size >= x.end for x in listed.values() if x)
