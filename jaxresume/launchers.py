"""Read this process's place in the job from the variables of Slurm, Open MPI or a TPU VM."""

import re
from collections.abc import Mapping

Environment = Mapping[str, str]

# Slurm uses step ids of this value and above for the batch script and the shell of `salloc`.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def find_launcher(environment: Environment, on_tpu_vm: bool) -> str | None:
    """Return JAX's name for the launcher, or None if it has started only this process."""
    # JAX's own detection is not used, because it queries a cloud's metadata server.
    for name in ("ompi", "slurm"):
        if (place := find_place(environment, name)) and place[0] > 1:
            return name
    if not on_tpu_vm:
        return None
    workers = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    if workers:
        return "gketpu" if "," in workers or "MEGASCALE_NUM_SLICES" in environment else None
    return None if "TPU_SKIP_MDS_QUERY" in environment else "gcetpu"


def find_place(environment: Environment, launcher: str | None) -> tuple[int, int] | None:
    """Return the number of processes and the id of this process, if the launcher gives them."""
    if launcher == "ompi":
        count = _number(environment, "OMPI_COMM_WORLD_SIZE")
        own = _number(environment, "OMPI_COMM_WORLD_RANK")
    elif launcher == "slurm" and _is_started_by_srun(environment):
        # SLURM_NTASKS may be the size of the whole allocation, of which this step is a part.
        count = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        own = _number(environment, "SLURM_PROCID")
    else:
        return None
    return None if count is None or own is None else (count, own)


def find_gpus(environment: Environment, launcher: str | None) -> list[int] | None:
    """Return the indices of the visible GPUs that this process should use.

    An empty list means all of them. None leaves the choice to JAX, which takes one GPU: the one
    whose index is this process's id on its machine.
    """
    if launcher not in ("slurm", "ompi") or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if launcher == "slurm":
        tasks, own = _tasks_on_this_node(environment), _number(environment, "SLURM_LOCALID")
    else:
        tasks = _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE")
        own = _number(environment, "OMPI_COMM_WORLD_LOCAL_RANK")
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    on_node = _number(environment, "SLURM_GPUS_ON_NODE")
    visible = len(listed.split(",")) if listed else None
    everything = list(range(visible or 0))
    if tasks == 1 or visible == 1 or (launcher == "slurm" and _binds_gpus(environment)):
        return everything
    if visible and visible < max(tasks or 0, on_node or 0):
        return everything  # A wrapper script has chosen this task's GPUs.
    shared = visible or on_node
    if not shared or not tasks or own is None or shared < tasks:
        return None
    each = shared // tasks
    return list(range(own * each, (own + 1) * each))


def _is_started_by_srun(environment: Environment) -> bool:
    # A batch script and the shell of `salloc` see Slurm's task counts too, but each is one process.
    step = _number(environment, "SLURM_STEP_ID", "SLURM_STEPID") or 0
    return "SLURM_STEP_NODELIST" in environment and step < _FIRST_SPECIAL_STEP


def _binds_gpus(environment: Environment) -> bool:
    """Whether Slurm shows each task only its own GPUs. --gpus-per-task implies that."""
    by_resource = re.search(r"gpu:([^+]+)", environment.get("SLURM_TRES_BIND", ""))
    if binding := environment.get("SLURM_GPU_BIND") or (by_resource and by_resource[1]):
        # With `closest`, several tasks may see the same GPUs.
        return "none" not in binding and "closest" not in binding
    per_task = environment.get("SLURM_TRES_PER_TASK", "")
    return "SLURM_GPUS_PER_TASK" in environment or "gpu" in per_task


def _tasks_on_this_node(environment: Environment) -> int | None:
    # "2(x3),1" is two tasks on each of three nodes, and one on the fourth.
    text = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text or "")
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    if (node := _number(environment, "SLURM_NODEID") or 0) < len(counts):
        return counts[node]
    place = find_place(environment, "slurm")
    if place and place[0] == _number(environment, "SLURM_STEP_NUM_NODES", "SLURM_NNODES"):
        return 1
    return _number(environment, "SLURM_NTASKS_PER_NODE")


def _number(environment: Environment, *names: str) -> int | None:
    """The value of the first of these variables that holds a number."""
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)
