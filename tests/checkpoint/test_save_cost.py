"""What makes a save cheaper must leave its files as they were."""

import asyncio
import errno
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint._src.serialization.types import ParamInfo

from jaxresume.checkpoint import orbax_io, sharding_file
from jaxresume.checkpoint.write import Write
from jaxresume.storage import files
from tests.support.loops import loop
from tests.support.runs import steps

can_advise = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="macOS takes no advice")


def test_the_sharding_file_has_the_bytes_that_orbax_gives_it(tmp_path, monkeypatch):
    rows = NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"))
    state = {
        "z": jax.device_put(np.ones(jax.device_count()), rows),
        "a": {"ü?>": jax.device_put(1.0), "key": jax.random.key(0), "host": np.ones(2)},
    }

    def saved(name, without):
        with monkeypatch.context() as patch:
            patch.setattr(*without)
            write = Write(files.resolve(tmp_path / name), 1, {}, lambda: None)
            write.begin(state)
            write.wait()
        return (tmp_path / name / "state/_sharding").read_bytes()

    ours = saved("ours", (orbax_io, "_stock_write_shardings", None))
    assert ours == saved("stock", (sharding_file, "write", orbax_io._stock_write_shardings))
    assert len(json.loads(ours)) == 3


def test_groups_of_leaves_that_are_written_at_once_all_reach_the_sharding_file(tmp_path):
    shardings = [jax.device_put(1.0).sharding]
    groups = [[ParamInfo(name=f"w{n}", parent_dir=files.resolve(tmp_path))] for n in range(8)]

    async def write_all():
        await asyncio.gather(*(sharding_file.write(shardings, x, primary_host=0) for x in groups))

    asyncio.run(write_all())
    assert len(json.loads((tmp_path / "_sharding").read_bytes())) == 8


@can_advise
def test_a_save_frees_the_page_cache_of_the_checkpoint_before_it(run_dir, monkeypatch):
    dropped = set()

    def note(descriptor, start, length, advice):
        assert (start, length, advice) == (0, 0, os.POSIX_FADV_DONTNEED)
        dropped.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "posix_fadvise", note)
    loop(run_dir, stop_at=1, keep_last=None)
    loop(run_dir, keep_last=None)
    *earlier, _ = steps(run_dir)
    stores = [Path(run_dir, f"checkpoints/{step}/state/ocdbt.process_0") for step in earlier]
    assert len(earlier) > 1
    assert dropped == {x.stat().st_ino for store in stores for x in store.rglob("*") if x.is_file()}


@can_advise
def test_a_file_system_that_refuses_to_free_its_cache_does_not_fail_a_save(run_dir, monkeypatch):
    refused = []

    def refuse(*arguments):
        refused.append(arguments)
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "posix_fadvise", refuse)
    loop(run_dir)
    assert refused
    assert steps(run_dir)[-1] == 9
