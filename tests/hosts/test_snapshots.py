"""On many hosts the loop goes on while a save is written, with or without room for a snapshot."""

import re
import signal
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax._src.interpreters import pxla
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxresume as jr
from jaxresume.checkpoint import digest, host_copy, snapshot
from jaxresume.checkpoint.write import Write
from jaxresume.run.writer import RunWriter
from tests.support.hosts import start_script
from tests.support.loops import make_stream
from tests.support.runs import ending, steps

pytestmark = pytest.mark.process
SPECS = {"rows": P("a"), "columns": P(None, "a"), "everywhere": P()}
START = np.arange(64 * 16, dtype=np.float32).reshape(64, 16)


@pytest.fixture
def both(processes, loopback_only, tmp_path):
    module = "tests.hosts.test_snapshots"
    return lambda *plays: start_script(processes, loopback_only, 2, module, tmp_path, *plays)


def outcomes(hosts):
    lines = (host.out.splitlines() for host in hosts.ends(0))
    return [dict(line.split(": ", 1) for line in own if ": " in line) for own in lines]


def assert_exact(run):
    for step in (2, 4):
        state = jr.restore(run, step)  # It checks each digest.
        for name in (*SPECS, "numpy"):
            np.testing.assert_array_equal(state[name], START + step)


def test_hosts_agree_on_a_snapshot_and_refuse_replicas_that_differ(both, tmp_path):
    for said in outcomes(both("room", "no_room_on_one", "drift")):
        assert (said["room"], said["no_room_on_one"]) == ("2 snapshots", "0 snapshots")
        assert re.match(r"Refused.*leaf everywhere is not sharded, yet differs", said["drift"])
    assert_exact(tmp_path / "room")
    assert_exact(tmp_path / "no_room_on_one")
    assert steps(tmp_path / "drift") == []


@pytest.mark.full
def test_one_hosts_failure_reaches_all_and_the_programs_own_orbax_still_works(both, tmp_path):
    for said in outcomes(both("cannot_begin", "cannot_copy", "own_orbax")):
        for play in ("cannot_begin", "cannot_copy"):
            assert re.match(r"SaveFailed\('(host .: )?Could not save step 2.*No space", said[play])
            assert steps(tmp_path / play) == []
    assert_exact(tmp_path / "own_orbax")


@pytest.mark.full
@pytest.mark.parametrize("play", ["cannot_hash", "cannot_copy_in_the_loop"])
def test_a_host_that_fails_between_the_meetings_leaves_no_other_waiting(play, both, tmp_path):
    for host in both(play):
        host.ends(0, 1)  # The script catches the error, unless its host was still waiting.
        assert re.search("Could not save step 2.*No space left", host.out + host.err)
    assert steps(tmp_path / play) == []


@pytest.mark.full
def test_a_host_that_dies_before_the_saving_threads_meet_is_a_lost_host(both, tmp_path):
    first, second = both("dies")
    second.ends(-signal.SIGKILL)
    first.ends(75)
    assert steps(tmp_path / "dies") == []
    assert ending(tmp_path / "dies", 1)["reason"] == "another host was lost"


def make_state():
    mesh = Mesh(jax.devices(), ("a",))
    placed = {
        name: jax.make_array_from_callback(
            START.shape, NamedSharding(mesh, spec), START.__getitem__
        )
        for name, spec in SPECS.items()
    }
    key = jax.jit(lambda: jax.random.key(0), out_shardings=NamedSharding(mesh, P()))()
    return {**placed, "key": key, "numpy": START.copy()}


@jax.jit(donate_argnums=0)
def step(state):
    moved = {name: state[name] + 1 for name in SPECS}
    return {**moved, "key": jax.random.fold_in(state["key"], 1)}


def play(name, folder, patch):
    """No save may write until the loop has made the next step, which donates the state."""
    second, snapshots, stepped = jax.process_index() == 1, [], threading.Semaphore(0)
    wait, copy = Write.wait, snapshot.copy

    def held(write):
        assert stepped.acquire(timeout=60)
        if name == "dies" and second:
            signal.raise_signal(signal.SIGKILL)
        wait(write)

    def counted(tree, *spare):
        snapshots.extend([1] * (isinstance(tree, dict) and "rows" in tree))
        return copy(tree, *spare)

    def full(*_):
        raise OSError(28, "No space left on device")

    patch.setattr(Write, "wait", held)
    patch.setattr(snapshot, "copy", counted)
    if name in ("no_room_on_one", "cannot_copy_in_the_loop"):
        patch.setattr(snapshot, "fits", lambda _: not second)
    if name == "cannot_begin":
        patch.setattr(RunWriter, "begin_save", full)
    if name.startswith("cannot_copy") and second:
        patch.setattr(host_copy, "to_host", full)
    if name == "cannot_hash" and second:
        patch.setattr(digest, "of_pieces", full)
    options = {"steps": 4, "every_steps": 2, "every_epochs": None}
    with jr.Run(folder / name, make_state(), make_stream(40, batch_size=8), **options) as run:
        for _ in run:
            on_host = run.state.pop("numpy")
            on_host += 1
            run.state = {**jax.block_until_ready(step(run.state)), "numpy": on_host}
            if name == "drift" and second:
                run.state["everywhere"] = with_other_values(run.state["everywhere"])
            if run.step == 3 and name == "own_orbax":
                # One host lets the run's save begin first, and the other the program's own.
                threading.Timer(1 if second else 0, stepped.release).start()
                threading.Event().wait(0 if second else 0.5)
                with ocp.StandardCheckpointer() as own:
                    own.save(folder / "own", {"rows": run.state["rows"]})
            elif run.step > 2:
                stepped.release()
    return f"{len(snapshots)} snapshots"


def with_other_values(array):
    shards = [jax.device_put(START, shard.device) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def forbid_programs_across_hosts_off_the_loop():
    run_program = pxla.ExecuteReplicated.__call__

    def checked(program, *arguments):
        is_local = all(x.is_fully_addressable for x in arguments if isinstance(x, jax.Array))
        assert is_local or threading.current_thread() is threading.main_thread()
        return run_program(program, *arguments)

    pxla.ExecuteReplicated.__call__ = checked
    # JAX would run a program that it has seen before from C++, without that method.
    jax._src.pjit._get_fastpath_data = lambda *_, **__: None


if __name__ == "__main__":
    coordinator, count, number, folder, *plays = sys.argv[1:]
    jr.connect(coordinator, int(count), int(number))
    forbid_programs_across_hosts_off_the_loop()
    for name in plays:
        with pytest.MonkeyPatch.context() as patch:
            try:
                print(f"{name}: {play(name, Path(folder), patch)}")
            except (jr.Refused, jr.SaveFailed) as error:
                print(f"{name}: {error!r}")
