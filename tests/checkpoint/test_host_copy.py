"""With no room for a snapshot, the loop waits for one copy, and all else is done from that."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxresume as jr
from jaxresume.checkpoint import digest, host_copy, orbax_io, snapshot
from jaxresume.checkpoint.facts import RunFacts
from jaxresume.checkpoint.write import Write
from jaxresume.storage import files

VALUES = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
SPECS = {"rows": P(("a", "b")), "grid": P("a", "b"), "partly": P(None, "a"), "everywhere": P()}


def make_state():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    placed = {name: jax.device_put(VALUES, NamedSharding(mesh, x)) for name, x in SPECS.items()}
    return {**placed, "key": jax.random.key(3), "numpy": VALUES.copy(), "number": 7}


@pytest.fixture(params=["cpu", "tpu", "tpu alone"])
def backend(request, monkeypatch):
    """For an accelerator, the copies are Orbax's own. They run on a CPU too."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param.split()[0])
    if request.param == "tpu alone":
        monkeypatch.setattr(digest, "_cpu", lambda: None)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("has_room", [False, True])
def test_the_state_may_be_destroyed_once_the_write_has_begun(tmp_path, monkeypatch, has_room):
    state, path, copied = make_state(), files.resolve(tmp_path / "1"), []
    expected = {name: digest.begin(leaf)().text for name, leaf in state.items()}
    to_host = host_copy.to_host
    monkeypatch.setattr(host_copy, "to_host", lambda tree: copied.append(1) or to_host(tree))
    monkeypatch.setattr(snapshot, "fits", lambda _: has_room)
    write = Write(path, 1, {"a": 1}, lambda: None)
    write.begin(state)
    assert (len(copied), tmp_path.joinpath("1").exists()) == (not has_room, False)
    state["numpy"][:] = 0
    for name in (*SPECS, "key"):
        state[name].delete()
    write.wait()
    assert len(copied) == 1
    assert write.checked_manifest(RunFacts(reasons=[], time=0), read_back="all").digests == expected
    loaded = ocp.load_checkpointables(tmp_path / "1", {"state": None})["state"]
    for name, spec in SPECS.items():
        np.testing.assert_array_equal(loaded[name], VALUES)
        assert loaded[name].sharding.spec == spec


def test_without_room_replicas_that_differ_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "fits", lambda _: False)
    sharding = make_state()["everywhere"].sharding
    copies = [jax.device_put(VALUES * (n != 3), device) for n, device in enumerate(jax.devices())]
    write = Write(files.resolve(tmp_path / "1"), 1, {"a": 1}, lambda: None)
    write.begin({"w": jax.make_array_from_single_device_arrays(VALUES.shape, sharding, copies)})
    with pytest.raises(jr.Refused, match="w is not sharded, yet differs"):
        write.wait()


def test_a_disk_gets_several_data_files_with_whole_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io, "_SMALLEST_FILE_BYTES", 1500)
    state = host_copy.to_host([jnp.asarray(VALUES + n) for n in range(5)])
    orbax_io.begin_save(path := files.resolve(tmp_path / "1"), state, {"a": 1})()
    sizes = files.sizes(path / "state/ocdbt.process_0/d").values()
    assert sum(VALUES.nbytes < size < 2 * VALUES.nbytes for size in sizes) == 5
