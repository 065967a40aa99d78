import pytest

import jaxresume as jr
from jaxresume.cluster import find_launcher
from tests.support.hosts import Hosts
from tests.support.runs import history

SRUN = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "localhost"}


@pytest.mark.parametrize(
    ("environment", "on_tpu_vm", "launcher"),
    [
        ({}, False, None),
        (SRUN, False, "slurm"),
        ({**SRUN, "SLURM_NTASKS": "1"}, False, None),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, False, None),
        ({**SRUN, "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "1"}, False, "ompi"),
        ({}, True, "gcetpu"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True, "gketpu"),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, False, None),
    ],
)
def test_launchers_are_told_from_the_environment(environment, on_tpu_vm, launcher):
    assert find_launcher(environment, on_tpu_vm) == launcher


@pytest.mark.parametrize(
    "place", [("127.0.0.1:1", 2, None), ("localhost", 2, 0), ("127.0.0.1:1", 2, 2)]
)
def test_incomplete_flags_are_refused(place):
    with pytest.raises(jr.Refused):
        jr.connect(*place)


def environments(launcher, number):
    if launcher == "slurm":
        own = {"SLURM_PROCID": number, "SLURM_LOCALID": number}
        return {**SRUN, "SLURM_JOB_ID": "7", **own}
    own = {"OMPI_COMM_WORLD_RANK": number, "OMPI_COMM_WORLD_LOCAL_RANK": number}
    return {
        "OMPI_MCA_orte_hnp_uri": "81920.0;tcp://127.0.0.1:1",
        "OMPI_COMM_WORLD_SIZE": "2",
        **own,
    }


@pytest.mark.process
@pytest.mark.parametrize("launcher", ["slurm", "ompi"])
def test_processes_find_each_other_under_a_launcher(train, loopback_only, run_dir, launcher):
    short = ("train.steps=2", "data.eval=null")
    both = Hosts(train(*short, env=environments(launcher, n), prefix=loopback_only) for n in "01")
    assert "on 2 hosts" in both.ends(0)[0].err
    assert (len(history(run_dir)), both[0].out, both[1].out) == (2, "", "")


@pytest.mark.process
def test_a_plain_run_opens_no_connection(train, loopback_only):
    touching = [[event, "", "SIGKILL"] for event in ("socket.connect", "socket.getaddrinfo")]
    assert "finished" in train("train.steps=2", faults=touching, prefix=loopback_only).ends(0).err
