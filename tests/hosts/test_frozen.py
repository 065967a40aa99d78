"""Many hosts write, check and repair one frozen copy, and any other number of hosts reads it."""

import json
import signal

import pytest

import jaxresume as jr
from jaxresume.tools.verify import verify
from tests.support import hosts
from tests.support.frozen_loop import copies, expected, loop, mishaps
from tests.support.runs import bits, flip_a_bit, on_disk, steps

pytestmark = [pytest.mark.process, pytest.mark.full]


@pytest.fixture
def launch(processes, loopback_only, run_dir):
    def launch(count, faults=(), **options):
        arguments = ("tests.support.frozen_loop", run_dir, json.dumps(options), json.dumps(faults))
        return hosts.start_script(processes, loopback_only, count, *arguments)

    return launch


def test_two_hosts_are_killed_and_go_on_and_one_host_ends_the_run(launch, run_dir):
    killed = launch(2, [["os.rename", r"/frozen/\w+\.saving$", "SIGKILL"]])
    killed[0].ends(-signal.SIGKILL)
    killed[1].ends(1, 75, -signal.SIGABRT)
    launch(2, stop_at=3).ends(0)
    (copy,) = copies(run_dir)
    assert (copy / "state/ocdbt.process_1").exists()
    before = on_disk(copy)
    assert bits(loop(run_dir, seed=1).state) == bits(expected())
    assert on_disk(copy) == before


def test_all_hosts_hear_of_a_lost_copy_and_of_a_change_in_one_hosts_shard(
    launch, run_dir, tmp_path
):
    err = launch(2, mishaps=True, keep_last=None).ends(0)[0].err
    assert "it is missing. Writing it again" in err
    assert "has changed: base/rows" in err
    assert verify(run_dir).ok
    baseline = tmp_path / "baseline"
    loop(baseline, each=mishaps(baseline), keep_last=None)
    for step in (2, 6, 8):
        assert bits(jr.restore(run_dir, step)) == bits(jr.restore(baseline, step))
    assert bits(jr.restore(run_dir)) != bits(expected())


def test_damage_to_the_second_hosts_part_is_refused_or_repaired_by_all(launch, run_dir):
    launch(2, stop_at=3).ends(0)
    (copy,), kept = copies(run_dir), steps(run_dir)
    flip_a_bit(max(copy.glob("state/ocdbt.process_1/d/*"), key=lambda file: file.stat().st_size))
    for host in launch(2, seed=1).ends(2):
        assert f"Put {copy} back" in host.err
    assert steps(run_dir) == kept
    assert "is repaired" in launch(2).ends(0)[0].err
    assert bits(jr.restore(run_dir)) == bits(expected())
    assert verify(run_dir).ok
    assert not (run_dir / "damaged").exists()
