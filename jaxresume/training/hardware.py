"""What differs between accelerators: determinism, memory, and whether one is in use at all."""

import contextlib
import math
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax._src import xla_bridge

from jaxresume import extras
from jaxresume.config.load import load
from jaxresume.config.schema import Config
from jaxresume.errors import Error
from jaxresume.messages import log
from jaxresume.storage import inputs
from jaxresume.storage.files import PathLike

_DETERMINISTIC = "xla_gpu_deterministic_ops"
_FIRST_DRIVER_FOR_CUDA_13 = 580


def is_deterministic(config: Config, platform: str) -> bool:
    """Whether the step is deterministic. The user's XLA_FLAGS take precedence over the config."""
    given = re.findall(rf"--{_DETERMINISTIC}(?:=(\w+))?", os.environ.get("XLA_FLAGS", ""))
    wanted = given[-1].lower() not in ("false", "0") if given else config.train.deterministic
    return wanted or platform != "gpu"


def compiler_options(config: Config, platform: str) -> dict[str, bool | str]:
    """XLA's options for the trainer's functions. XLA_FLAGS and other code are not affected."""
    options: dict[str, bool | str] = {}
    if platform == "gpu":
        # Otherwise a host waits for the autotuning of another host that had the program cached.
        options["xla_gpu_shard_autotuning"] = False
    if platform == "gpu" and is_deterministic(config, platform):
        # Otherwise atomic additions and timed autotuning make each launch round differently.
        options[_DETERMINISTIC] = True
        options["xla_gpu_per_fusion_autotune_cache_dir"] = ""
    if config.train.fixed_reduction:
        # These run only for several devices, and change how the passes after them simplify.
        options["xla_disable_hlo_passes"] = "spmd-cleanup"
    return options


def pin_cpu_threads(source: PathLike | Mapping[str, object], overrides: Sequence[str]) -> None:
    """With `fixed_reduction`, fix the number of XLA's CPU threads. Call this before JAX starts.

    XLA divides a sum among its threads. It has one thread for each core or each simulated device,
    whichever is more. With at least eight threads, up to eight devices all round alike.
    """
    if xla_bridge.backends_are_initialized() or "PJRT_NPROC" in os.environ:
        return
    # An error in the config is reported later, when the job is prepared.
    if isinstance(source, Mapping) or inputs.can_be_read_twice(os.path.expanduser(source)):
        with contextlib.suppress(Error):
            if load(source, overrides).train.fixed_reduction:
                os.environ["PJRT_NPROC"] = str(max(8, os.cpu_count() or 1))


def warn_of_an_unused_gpu() -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"] or hidden:
        return
    if found := _nvidia_gpu():
        name, driver = found
        extra = "cuda13" if driver >= _FIRST_DRIVER_FOR_CUDA_13 else "cuda12"
        log.warning(
            f"This machine has a GPU ({name}), but JAX is using the CPU. Run "
            f"{extras.install_command(extra)}, or set JAX_PLATFORMS=cpu to use the CPU."
        )


def _nvidia_gpu() -> tuple[str, int] | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        said = subprocess.run(query, capture_output=True, text=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None  # A driver that does not answer offers no GPU to use.
    found = re.match(r"(.+), (\d+)\.", said)
    return (found[1], int(found[2])) if found else None


def is_out_of_memory(error: BaseException) -> bool:
    from_xla = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
    return from_xla and bool(re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)))


@contextlib.contextmanager
def memory_explained(advice: str) -> Iterator[None]:
    """If a device runs out of memory, say so in a few words, and add the advice."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[0][:200]
        raise Error(f"The device ran out of memory ({cause}). {advice}") from error


def memory_advice(config: Config, devices: int, from_task: Sequence[str]) -> str:
    """The overrides to try when a device runs out of memory, as a sentence."""
    size, batch = config.microbatch_size, math.gcd(*config.data.batch_sizes)
    # The devices of one tensor group share their examples.
    is_tensor_only = config.mesh.tensor == -1
    parts = (
        abs(config.mesh.data * config.mesh.fsdp)
        if is_tensor_only
        else devices // config.mesh.tensor
    )
    unit = 1 if config.train.fixed_reduction else parts
    smaller = [count for count in range(unit, size // 2 + 1, unit) if batch % count == 0]
    ways = [f"train.microbatch_size={smaller[-1]}, which keeps the batch"] if smaller else []
    ways += ["train.precision=bfloat16"] * (config.train.precision == "float32")
    ways += from_task
    ways += ["mesh.fsdp=-1"] * (parts > 1 and config.mesh.fsdp == 1)
    return f"Try {'; or '.join(ways or ['a smaller model, or more devices'])}."
