"""Join the other processes of a job, where there are any."""

import os
import re
from collections.abc import Mapping

import jax
from jax._src import cloud_tpu_init

from jaxresume.errors import Refused

# How long the others wait for a host that has died or left. JAX's own limits are 100 s and 300 s.
_PATIENCE_SECONDS = 15
# JAX's name for each launcher, and the variables that hold the process count and this one's number.
_LAUNCHERS = {
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "slurm": ("SLURM_NTASKS", "SLURM_PROCID"),
}

_alone = False


def connect(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Start `jax.distributed` if this is one of several processes. Call it before using JAX.

    With no arguments it acts on a TPU VM and under Slurm or Open MPI, and elsewhere does nothing.
    `num_processes=1` keeps this process alone wherever it runs.
    """
    global _alone
    _alone = _alone or num_processes == 1
    launcher = find_launcher(os.environ, cloud_tpu_init.running_in_cloud_tpu_vm)
    by_hand = (coordinator, num_processes, process_id)
    if _alone or jax.distributed.is_initialized() or (launcher, *by_hand) == (None,) * 4:
        return
    if launcher in _LAUNCHERS:
        size, rank = (int(os.environ[name]) for name in _LAUNCHERS[launcher])
        num_processes = size if num_processes is None else num_processes
        process_id = rank if process_id is None else process_id
    if launcher == "ompi" and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        launcher = None  # Open MPI 5 does not tell where its first process is.
    if launcher is None:
        _require_complete(coordinator, num_processes, process_id)
    _initialize(launcher, coordinator, num_processes, process_id)


def find_launcher(environment: Mapping[str, str], on_tpu_vm: bool) -> str | None:
    """Decided from the environment alone: JAX's own detection asks a cloud metadata server."""
    for name, (size, rank) in _LAUNCHERS.items():
        # A batch script sees Slurm's counts too, but only `srun` starts that many processes.
        launched = name != "slurm" or "SLURM_STEP_NODELIST" in environment
        if launched and rank in environment and int(environment.get(size, 1)) > 1:
            return name
    if not on_tpu_vm:
        return None
    workers = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    if workers:
        return "gketpu" if "," in workers or "MEGASCALE_NUM_SLICES" in environment else None
    return None if "TPU_SKIP_MDS_QUERY" in environment else "gcetpu"


def _require_complete(coordinator: str | None, count: int | None, number: int | None) -> None:
    if coordinator is None or count is None or number is None:
        raise Refused(
            "To join other processes, give --coordinator HOST:PORT, --num-processes and "
            "--process-id. To run alone, give --num-processes 1."
        )
    if not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise Refused(f"The coordinator must be HOST:PORT, not {coordinator!r}.")
    if not 0 <= number < count:
        raise Refused(f"The process id must lie in 0..{count - 1}, not be {number}.")


def _initialize(
    launcher: str | None, coordinator: str | None, count: int | None, number: int | None
) -> None:
    # That service takes SIGTERM for itself, and stops the hosts about a second late.
    jax.config.update("jax_enable_preemption_service", False)
    local = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            number,
            cluster_detection_method=launcher or "deactivate",
            coordinator_bind_address=coordinator if local else None,
            heartbeat_timeout_seconds=_PATIENCE_SECONDS,
            shutdown_timeout_seconds=_PATIENCE_SECONDS,
        )
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        if launcher != "gcetpu" or jax.process_count() > 1:
            raise Refused("JAX is already in use, so call jr.connect() earlier.") from error
