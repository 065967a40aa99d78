"""The machines that a check is for, and the CPU devices that simulate their accelerators."""

import importlib.metadata
import os
import re
import shutil
import subprocess

import jax
from jax._src import hardware_utils

from jaxresume.dry_run import Machines
from jaxresume.errors import Refused
from jaxresume.tools.plan import targets

# Each simulated device has a thread. The largest TPU slice has 6,144 chips.
_MOST_DEVICES = 8192


def simulate(target: str | None, devices: int | None, hosts: int | None, remote: bool) -> Machines:
    """Make JAX simulate the devices on the CPU. Call it before JAX has opened any device."""
    if target and devices:
        raise Refused(f"--target {target} says how many devices there are. Leave out --devices.")
    is_this_one = not (target or devices or hosts or remote)
    if target:
        platform, devices, usual_hosts = targets.layout(target)
        hosts = hosts or usual_hosts
    else:
        platform, own = _accelerators()
        if hosts and not devices:
            raise Refused("--hosts needs --devices, the number on all hosts together, or --target.")
        if platform == "tpu" and not devices:
            raise Refused(
                "On a TPU VM, --check needs the slice's type, because it does not ask the cloud. "
                "Give it, as in --target v5e-16."
            )
        devices, hosts = devices or own, hosts or 1
    if devices and devices % hosts:
        raise Refused(f"{devices} devices do not divide among {hosts} hosts.")
    if devices and devices > _MOST_DEVICES:
        raise Refused(f"A check can simulate at most {_MOST_DEVICES} devices, not {devices}.")
    os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that read data
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    if devices:
        jax.config.update("jax_num_cpu_devices", devices)
    return Machines(platform, jax.device_count(), hosts, is_this_one, remote)


def _accelerators() -> tuple[str, int]:
    """The platform that JAX would choose here, and its devices; 0 leaves their number to JAX."""
    if (jax.config.values["jax_platforms"] or "").partition(",")[0] == "cpu":
        return "cpu", 0
    if chips := hardware_utils.num_available_tpu_chips_and_device_id()[0]:
        return "tpu", chips
    cards = _count_gpus()
    return "gpu" if cards else "cpu", cards


def _count_gpus() -> int:
    names = (package.name or "" for package in importlib.metadata.distributions())
    if not shutil.which("nvidia-smi") or not any(re.match(r"jax[-_]cuda", x) for x in names):
        return 0
    try:
        said = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(f"Cannot count the GPUs: {error}. Give --target or --devices.") from None
    cards = len(re.findall(r"^GPU \d+:", said.stdout, re.MULTILINE))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    return min(cards, sum(name.strip() not in ("", "-1") for name in visible.split(",")))
