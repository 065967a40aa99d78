import signal

import jax
import pytest

import jaxresume as jr
from jaxresume import cluster, peers
from jaxresume.launchers import find_gpus, find_launcher
from tests.support.hosts import Hosts, free_address
from tests.support.runs import history

SRUN = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "localhost"}


@pytest.mark.parametrize(
    ("environment", "on_tpu_vm", "launcher"),
    [
        ({}, False, None),
        (SRUN, False, "slurm"),
        ({**SRUN, "SLURM_NTASKS": "1"}, False, None),
        ({**SRUN, "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}, False, None),
        ({**SRUN, "SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "2"}, False, "slurm"),
        ({**SRUN, "SLURM_STEP_ID": "4294967290"}, False, None),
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
    ("place", "words"),
    [
        (("127.0.0.1:1", 2, None), "To join other processes"),
        (("localhost", 2, 0), "must be HOST:PORT"),
        (("127.0.0.1:0", 2, 0), "a port from 1 to 65535"),
        (("127.0.0.1:65536", 2, 0), "a port from 1 to 65535"),
        (("127.0.0.1:1", 0, 0), "number of processes must be a whole number of 1 or more"),
        (("127.0.0.1:1", 2, 2), "from 0 to 1 for 2 processes, not 2"),
    ],
)
def test_incomplete_flags_are_refused(place, words):
    with pytest.raises(jr.Refused, match=words):
        jr.connect(*place)


def test_a_process_id_has_no_effect_on_a_lone_process(monkeypatch, caplog):
    monkeypatch.setattr(cluster, "_alone", False)
    jr.connect(num_processes=1, process_id=0)
    assert caplog.text == ""
    jr.connect(num_processes=1, process_id=3)
    assert "The process id 3 has no effect" in caplog.text


@pytest.mark.parametrize("started", [False, True])
def test_an_exit_timeout_that_comes_too_late_gets_a_warning(monkeypatch, caplog, started):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(peers, "_peers", object() if started else None)
    jr.connect(exit_timeout=5)
    assert ("exit timeout cannot be changed" in caplog.text) == started


EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


@pytest.mark.parametrize(
    ("tasks", "own", "more", "gpus"),
    [
        ("1(x2)", 0, EIGHT, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("1(x2)", 0, {}, []),
        ("", 0, {**EIGHT, "SLURM_STEP_NUM_NODES": "2"}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ("8(x2)", 5, EIGHT, [5]),
        ("8(x2),2", 1, {**EIGHT, "SLURM_NODEID": "2"}, [4, 5, 6, 7]),
        ("8", 5, {"CUDA_VISIBLE_DEVICES": "5", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_BIND": "gres/gpu:per_task:2"}, [0, 1]),
        ("8", 5, {**EIGHT, "SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "none"}, [5]),
        ("2", 1, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        ("2", 1, {"SLURM_GPUS_ON_NODE": "4"}, [2, 3]),
        ("2", 1, {}, None),
        ("1(x2)", 0, {**EIGHT, "JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_each_slurm_task_uses_the_gpus_that_it_was_given(tasks, own, more, gpus):
    environment = {**SRUN, "SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(own), **more}
    assert find_gpus(environment, "slurm") == gpus


def test_open_mpi_processes_share_their_machines_gpus():
    place = {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}
    assert find_gpus({**EIGHT, **place}, "ompi") == [6, 7]


def test_an_argument_goes_before_a_variable_and_that_before_the_default(monkeypatch):
    told = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: told.update(options))
    monkeypatch.setattr("jaxresume.cluster._alone", False)
    monkeypatch.setenv("JAXRESUME_HEARTBEAT_TIMEOUT", "7")
    monkeypatch.setenv("JAXRESUME_EXIT_TIMEOUT", "8")
    jr.connect("127.0.0.1:1", 2, 0, exit_timeout=9)
    assert (told["heartbeat_timeout_seconds"], told["shutdown_timeout_seconds"]) == (7, 9)
    assert told["initialization_timeout"] >= 1800


def test_bad_timeouts_are_refused(monkeypatch):
    for wrong in ({"heartbeat_timeout": 0}, {"exit_timeout": "1h"}, {"join_timeout": 3601}):
        with pytest.raises(jr.Refused, match=r"timeout.*seconds"):
            jr.connect(**wrong)
    monkeypatch.setenv("JAXRESUME_JOIN_TIMEOUT", "soon")
    with pytest.raises(jr.Refused, match="JAXRESUME_JOIN_TIMEOUT"):
        jr.connect()


@pytest.mark.process
def test_a_wait_to_join_says_whom_it_is_for_and_ends(train, loopback_only):
    def start(address, number, limit):
        place = (f"--coordinator={address}", "--num-processes=3", f"--process-id={number}")
        return train(*place, f"--join-timeout={limit}", prefix=loopback_only)

    address = free_address()
    patient = start(address, 0, 600)
    err = start(free_address(), 1, 1).ends(1).err
    assert "Timed out after waiting 1 seconds for all of hosts 0, 2" in err
    patient.until(lambda: f"Waiting for all of hosts 1, 2 to join at {address}" in patient.err)
    patient.send(signal.SIGTERM).ends(75)


def environments(launcher, number):
    if launcher == "slurm":
        own = {"SLURM_PROCID": number, "SLURM_LOCALID": number}
        own |= {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "2"}
        return {**SRUN, "SLURM_JOB_ID": "7", **own}
    own = {"OMPI_COMM_WORLD_RANK": number, "OMPI_COMM_WORLD_LOCAL_RANK": number}
    return {
        "OMPI_MCA_orte_hnp_uri": "81920.0;tcp://127.0.0.1:1",
        "OMPI_COMM_WORLD_SIZE": "2",
        **own,
    }


@pytest.mark.process
@pytest.mark.parametrize("launcher", ["slurm", pytest.param("ompi", marks=pytest.mark.full)])
def test_processes_find_each_other_under_a_launcher(train, loopback_only, run_dir, launcher):
    short = ("train.steps=2", "data.eval=null")
    both = Hosts(train(*short, env=environments(launcher, n), prefix=loopback_only) for n in "01")
    assert "on 2 hosts" in both.ends(0)[0].err
    assert (len(history(run_dir)), both[0].out, both[1].out) == (2, "", "")


@pytest.mark.process
def test_a_plain_run_opens_no_connection(train, loopback_only):
    touching = [[event, "", "SIGKILL"] for event in ("socket.connect", "socket.getaddrinfo")]
    assert "finished" in train("train.steps=2", faults=touching, prefix=loopback_only).ends(0).err
