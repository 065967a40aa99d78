"""Large shards are read straight into the memory that the run's first step donates."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxresume as jr
from jaxresume.checkpoint import cpu_memory, manifest, snapshot, zarr_io
from jaxresume.checkpoint.manifest import Damaged
from jaxresume.checkpoint.reading import read
from jaxresume.storage import files
from tests.checkpoint.test_digest import DTYPES, random_bits
from tests.support import spoiled_saves
from tests.support.loops import make_stream


@pytest.fixture
def saved(run_dir, monkeypatch):
    """A checkpoint whose leaves all count as large, and their values."""
    monkeypatch.setattr(cpu_memory, "HUGE_PAGE_BYTES", 1)
    monkeypatch.setattr(cpu_memory, "WORTHWHILE_BYTES", 1)
    values = {dtype: random_bits(dtype, (64, 32)) for dtype in DTYPES if dtype != "float64"}
    with jr.Run(run_dir, jax.device_put(values), make_stream(), steps=1) as run:
        for _ in run:
            run.state = jax.tree.map(lambda x: x.copy(), run.state)
    return files.resolve(run_dir / "checkpoints/1"), values


def restored(path, values, spec):
    sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b")), spec)
    return read.restore(path, read.check(path), values, dict.fromkeys(values, sharding))


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def test_each_type_comes_back_and_can_be_donated(saved):
    path, values = saved
    with jax.debug_nans(True):
        state = restored(path, values, P(None, "a"))
    assert {name: np.asarray(x).tobytes() for name, x in state.items()} == {
        name: x.tobytes() for name, x in values.items()
    }
    array = restored(path, {"int32": values["int32"]}, P(None, "a"))["int32"]
    before = addresses(array)
    assert len(set(before)) == 4
    assert addresses(jax.jit(lambda x: x + 1, donate_argnums=0)(array)) == before


def test_the_first_snapshot_goes_to_memory_that_was_set_aside(saved, monkeypatch):
    (path, values), made, unwritten = saved, [], cpu_memory.unwritten

    def noting(*arguments):
        arrays = unwritten(*arguments)
        made.extend(array.unsafe_buffer_pointer() for array in arrays)
        return arrays

    state = restored(path, {name: values[name] for name in ("int32", "int4")}, P("b"))
    monkeypatch.setattr(cpu_memory, "unwritten", noting)
    copied = snapshot.copy(state)
    assert sorted(addresses(copied["int32"])) == sorted(made)
    assert all(np.array_equal(copied[name], values[name]) for name in state)


def test_the_restore_function_reads_large_leaves_whole(saved, run_dir, monkeypatch):
    path, values = saved
    monkeypatch.delattr(zarr_io.Stored, "pieces")
    for name, array in jr.restore(run_dir).items():
        assert np.asarray(array).tobytes() == values[name].tobytes()
    spoiled_saves.flip_a_bit(path)
    with pytest.raises(jr.errors.Error, match="does not match its digest"):
        jr.restore(path)


def test_damage_shows_there_too(saved):
    path, values = saved
    spoiled_saves.flip_a_bit(path)
    with pytest.raises(Damaged, match="do not match their digest"):
        restored(path, values, P())
    spoiled_saves.cut_a_file(path)
    with pytest.raises(Damaged, match="does not read"):
        read.restore(path, manifest.read(path), values, dict.fromkeys(values))
