"""Any pytree on the devices, from a Stream and from a pipeline of another library."""

import collections
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxresume as jr
from jaxresume.data.digest import row_digests
from jaxresume.run.placing import place_own_rows, require_same_outline
from jaxresume.tools.history import history
from jaxresume.tools.records import records
from tests.support.hosts import start_script
from tests.support.loops import Crash
from tests.support.trees import Pair, Sentences, pad_to_longest

X = np.arange(24, dtype="float32").reshape(8, 3)


def by_rows():
    return NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"))


def test_every_kind_of_leaf_becomes_an_array_on_the_devices():
    batch = collections.UserDict(
        x=Pair(jnp.asarray(X), None),
        ids=[[1, 2]] * 8,
        swapped=X.astype(">f4"),
        edges=np.arange(5),
        more=[0.5, np.int64(3)],
    )
    placed = place_own_rows(batch, by_rows())
    shards = jax.tree.map(lambda leaf: leaf.addressable_shards[0].data.shape, placed.batch)
    rows = {"x": Pair((2, 3), None), "ids": (2, 2), "swapped": (2, 3)}
    assert shards == {**rows, "edges": (5,), "more": [(), ()]}
    assert placed.examples == 8
    np.testing.assert_array_equal(placed.batch["swapped"], X)


def test_a_buffer_that_the_pipeline_fills_again_does_not_change_the_batch():
    raw = np.zeros(4096 + 64, np.uint8)
    buffer = raw[-raw.ctypes.data % 64 :][:4096]  # XLA shares only memory that is aligned.
    placed = place_own_rows(buffer, by_rows())
    buffer[:] = 1
    assert not np.asarray(placed.batch).any()


@pytest.mark.full
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    batch = [torch.tensor(X, requires_grad=True), torch.tensor(X).bfloat16(), torch.tensor(2)]
    placed = place_own_rows(batch, by_rows())
    assert (
        placed.digest == place_own_rows([X, X.astype(jnp.bfloat16), np.int64(2)], by_rows()).digest
    )
    np.testing.assert_array_equal(placed.batch[1].astype("float32"), X)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": {"text": ["one", "two"]}}, "a/text .* takes only numbers"),
        ((X, [[1], [2, 3]]), "item 1 is a list whose items differ"),
        ({"a": {"id": np.array([2**40])}}, "a/id in this batch holds"),
        ({"x": X, "example_mask": X > 0}, "one value for each row"),
        (X[:0], "no rows"),
        (None, "no arrays"),
    ],
)
def test_what_cannot_go_to_a_device_is_named(batch, message):
    with pytest.raises(jr.Refused, match=message):
        place_own_rows(batch, by_rows())


def add_up(run_dir, stream, crash_at=None, **options):
    """Each step adds its batch to the state, whatever the shapes, and knows of no mask."""
    with jr.Run(run_dir, {"sum": jnp.int32(0)}, stream, every_steps=2, **options) as run:
        for batch in run:
            if run.step == crash_at:
                raise Crash
            run.state = {"sum": run.state["sum"] + np.sum(np.asarray(batch[0]), dtype="int32")}
    return int(run.state["sum"])


def sentences(collate=lambda records: (pad_to_longest(records)["tokens"],)):
    return jr.Stream(Sentences(), batch_size=4, epochs=2, collate=collate)


def test_tuples_of_changing_shapes_resume_and_no_padding_is_trained_on(tmp_path):
    with pytest.raises(Crash):
        add_up(tmp_path / "a", sentences(), crash_at=8)
    expected = 2 * sum(Sentences()[number]["tokens"].sum() for number in range(22))
    assert add_up(tmp_path / "a", sentences()) == add_up(tmp_path / "b", sentences()) == expected
    rows = list(history(tmp_path / "a"))
    assert rows == list(history(tmp_path / "b"))
    assert [row["examples"] for row in rows[4:7]] == [20, 22, 26]
    assert len(records(tmp_path / "a", 6).records) == 2


@pytest.mark.parametrize(("source", "rows"), [({0: X}, [4, 4]), ({0: X[:6], 1: None}, [4, 2])])
def test_a_dict_whose_keys_are_numbers(run_dir, source, rows):
    assert add_up(run_dir, jr.Stream(source, batch_size=4, epochs=1)) == source[0].sum()
    assert [row["examples"] for row in history(run_dir)] == np.cumsum(rows).tolist()


def test_a_leaf_of_objects_in_a_stream_is_named(run_dir):
    with pytest.raises(jr.Refused, match="a/b in the records has the type object"):
        add_up(run_dir, jr.Stream([{"a": {"b": object()}}], batch_size=4, epochs=1))


def test_a_resume_with_another_structure_is_refused(run_dir):
    add_up(run_dir, sentences(), steps=2)
    with pytest.raises(jr.Refused, match=r"data\.transform"):
        add_up(run_dir, sentences(lambda records: [pad_to_longest(records)["tokens"]]))


@pytest.mark.process
def test_two_hosts_join_their_leaves_and_name_a_shape_that_differs(processes, loopback_only):
    started = start_script(processes, loopback_only, 2, "tests.run.test_placing", devices=2)
    first, second = (json.loads(host.out.splitlines()[-1]) for host in started.ends(0))
    assert first["joined"] == second["joined"] == [X.tolist(), 7, [0, 0, 1, 1]]
    assert first["refused"] == second["refused"]
    shape, scalar, rows = first["refused"]
    assert "step 5: for a/x, host 0 has float32[4, 1], and host 1 has float32[4, 2]" in shape
    assert "for item 1, host 0 has int64[] = 0, and host 1 has int64[] = 1" in scalar
    assert "3 rows on this host, which do not divide among its 2 devices" in rows
    whole = int(row_digests((X, np.array(7)), np.arange(8)).sum())
    assert (first["digest"] + second["digest"]) % 2**64 == whole


def on_a_host(host):
    from jax.experimental.multihost_utils import process_allgather

    own, refused = X[4 * host :][:4], []
    placed = place_own_rows((own, 7, np.full(2, host)), by_rows())
    require_same_outline(placed.outline, 1)
    for batch in ({"a": {"x": own[:, : host + 1]}}, (own, host), own[:3]):
        with pytest.raises(jr.Refused) as error:
            require_same_outline(place_own_rows(batch, by_rows()).outline, 5)
        refused.append(str(error.value))
    joined = [leaf.tolist() for leaf in process_allgather(placed.batch, tiled=True)]
    digest = place_own_rows((own, 7), by_rows()).digest
    print(json.dumps({"joined": joined, "refused": refused, "digest": digest}))


if __name__ == "__main__":
    jr.connect(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    on_a_host(int(sys.argv[3]))
