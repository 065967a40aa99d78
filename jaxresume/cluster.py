"""Join the other processes of a job, where there are any."""

import os
import re
from concurrent.futures import Future, wait
from dataclasses import fields

import jax
from jax._src import cloud_tpu_init, distributed

from jaxresume import background, noticeboard, peers, supervised
from jaxresume.errors import Error, Refused, whole_number
from jaxresume.launchers import find_gpus, find_launcher, find_place
from jaxresume.messages import log
from jaxresume.noticeboard import Timeouts

# XLA's coordinator gives up after this long, and JAX has no argument to change that.
_LONGEST_JOIN_SECONDS = 3600
# JAX aborts the process when its own join timeout ends, so that timeout is set later than ours.
_JAX_MARGIN_SECONDS = 60
_POLL_SECONDS = 0.2
_HIGHEST_PORT = 65535

_alone = False


def connect(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    join_timeout: int | None = None,
    heartbeat_timeout: int | None = None,
    exit_timeout: int | None = None,
) -> None:
    """Start `jax.distributed` if this is one of several processes. Call it before using JAX.

    On a TPU VM and under Slurm or Open MPI, it needs no arguments. Anywhere else, a call with no
    arguments does nothing. The timeouts are in seconds. Environment variables such as
    `JAXRESUME_JOIN_TIMEOUT` change their defaults.

    Args:
        coordinator: Process 0's address, as HOST:PORT.
        num_processes: The number of processes. With 1, this process runs alone, even in a cluster.
        process_id: The number of this process, counted from 0.
        join_timeout: How long to wait for all hosts to start. The default is 1800.
        heartbeat_timeout: How long a host may be silent before it counts as dead. The default
            is 100.
        exit_timeout: How long to wait at exit for the other hosts. The default is 3600.

    Raises:
        Refused: An argument is missing or wrong, or JAX is already in use.
        errors.Error: The other hosts did not join in time.

    Example:
        >>> jr.connect("10.0.0.1:1234", num_processes=2, process_id=0)
    """
    global _alone
    given = {"join": join_timeout, "heartbeat": heartbeat_timeout, "exit": exit_timeout}
    timeouts = _choose_timeouts(given)
    if num_processes == 1 and process_id:
        log.warning(f"The process id {process_id} has no effect, since there is only one process.")
    _alone = _alone or num_processes == 1
    if jax.distributed.is_initialized():
        if join_timeout or heartbeat_timeout:
            log.warning(
                "The hosts have joined already, so the join and heartbeat timeouts cannot be "
                "changed. Set them in the call that starts jax.distributed."
            )
        if exit_timeout and peers.has_started():
            log.warning(
                "The exit timeout cannot be changed any more. Set it in the first call of "
                "jr.connect, before a Run is entered."
            )
        peers.start(timeouts)
        return
    launcher = find_launcher(os.environ, cloud_tpu_init.running_in_cloud_tpu_vm)
    if _alone or (launcher, coordinator, num_processes, process_id) == (None,) * 4:
        return
    if place := find_place(os.environ, launcher):
        num_processes = place[0] if num_processes is None else num_processes
        process_id = place[1] if process_id is None else process_id
    gpus = find_gpus(os.environ, launcher)
    if jax.config.read("jax_cuda_visible_devices") != "all":
        gpus = []  # The program has chosen its GPUs itself.
    if launcher == "ompi" and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        launcher = None  # Open MPI 5 does not give the address of its first process.
    if launcher is None:
        _require_complete(coordinator, num_processes, process_id)
    _initialize(launcher, coordinator, num_processes, process_id, gpus, timeouts)
    peers.start(timeouts)


def _choose_timeouts(given: dict[str, int | None]) -> Timeouts:
    """Take each timeout from its argument, else its environment variable, else the default."""
    chosen = {}
    for field in fields(Timeouts):
        variable = f"JAXRESUME_{field.name.upper()}_TIMEOUT"
        if given[field.name] is not None:
            chosen[field.name] = whole_number(f"{field.name}_timeout (seconds)", given[field.name])
        elif text := os.environ.get(variable):
            value = int(text) if text.isdecimal() else text
            chosen[field.name] = whole_number(f"{variable} (seconds)", value)
    if chosen.get("join", 0) > _LONGEST_JOIN_SECONDS:
        raise Refused(
            f"The join timeout can be at most {_LONGEST_JOIN_SECONDS} seconds, not "
            f"{chosen['join']}. That is JAX's own limit."
        )
    return Timeouts(**chosen)


def _require_complete(coordinator: str | None, count: int | None, number: int | None) -> None:
    if coordinator is None or count is None or number is None:
        raise Refused(
            "To join other processes, give --coordinator HOST:PORT, --num-processes and "
            "--process-id. To run alone, give --num-processes 1."
        )
    address = re.fullmatch(r".+:(\d{1,5})", coordinator)
    if not address or not 1 <= int(address[1]) <= _HIGHEST_PORT:
        raise Refused(
            f"The coordinator must be HOST:PORT, with a port from 1 to {_HIGHEST_PORT}, not "
            f"{coordinator!r}."
        )
    whole_number("The number of processes", count)
    if not 0 <= number < count:
        raise Refused(
            f"The process id must be from 0 to {count - 1} for {count} processes, not {number}."
        )


def _initialize(
    launcher: str | None,
    coordinator: str | None,
    count: int | None,
    number: int | None,
    gpus: list[int] | None,
    timeouts: Timeouts,
) -> None:
    # JAX's preemption service would take over SIGTERM, and stop the hosts about a second late.
    jax.config.update("jax_enable_preemption_service", False)
    local = coordinator is not None and coordinator.startswith(("127.", "localhost:", "[::1]:"))

    def initialize() -> None:
        jax.distributed.initialize(
            coordinator,
            count,
            number,
            local_device_ids=gpus,
            cluster_detection_method=launcher or "deactivate",
            coordinator_bind_address=coordinator if local else None,
            initialization_timeout=timeouts.join + _JAX_MARGIN_SECONDS,
            heartbeat_timeout_seconds=timeouts.heartbeat,
            shutdown_timeout_seconds=timeouts.exit,
        )

    try:
        # On the main thread, `initialize` would block signal handlers until all hosts have joined.
        _wait_for_all(background.start("join", initialize), timeouts.join)
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        if launcher != "gcetpu" or jax.process_count() > 1:
            raise Refused(
                "JAX is already in use, so this process can no longer join the others. Call "
                "jr.connect() before anything uses JAX."
            ) from error


def _wait_for_all(joining: Future[object], limit: int) -> None:
    waiting = noticeboard.Wait()
    while not wait([joining], _POLL_SECONDS).done:
        if waiting.seconds > limit:
            supervised.tell(supervised.Event.JOIN_TIMED_OUT)
            peers.skip_goodbye(Error.exit_code)
            raise Error(
                f"Timed out after waiting {limit} seconds for {_awaited()}. Start the same "
                "command on every host, or raise --join-timeout. To run alone, give "
                "--num-processes 1."
            )
        waiting.remind(_awaited(), "To run alone, give --num-processes 1.")
    joining.result()


def _awaited() -> str:
    """Describe what this host is waiting for, to follow the words "waiting for"."""
    state = distributed.global_state
    if state.client is None:
        return "the address of host 0"
    # All are named: until every host has joined, the coordinator cannot say which are missing.
    others = noticeboard.other_hosts()
    return (
        f"{'all of ' * (len(others) > 1)}{noticeboard.name_hosts(others)} to join at "
        f"{state.coordinator_address}"
    )
