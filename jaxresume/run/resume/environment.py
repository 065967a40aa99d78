"""The versions and devices that a run's arithmetic depends on."""

import contextlib
import importlib.metadata
import os
import platform
import re
import sys

import jax
from jax.sharding import Mesh

from jaxresume import dry_run, hosts
from jaxresume.data.images.classes import folders_in
from jaxresume.data.images.decoding import pillow_version
from jaxresume.messages import log
from jaxresume.run.directory import step_record
from jaxresume.run.directory.step_record import StepRecord
from jaxresume.run.resume import drift
from jaxresume.run.resume.drift import Change, Settings
from jaxresume.storage.documents import Document

_PACKAGES = ("jaxresume", "jax", "jaxlib", "libtpu", "numpy", "flax", "optax")
# These decide which bytes a transform makes of a record.
_HOST = ("processor", "numpy", "pillow")
# These choose thread counts, kernels, or the order in which a collective adds.
_VARIABLES = (
    "PJRT_NPROC",
    "NPROC",
    "LIBTPU_INIT_ARGS",
    "NVIDIA_TF32_OVERRIDE",
    "CUBLAS_WORKSPACE_CONFIG",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_NVLS_ENABLE",
    "ONEDNN_MAX_CPU_ISA",
    "ONEDNN_DEFAULT_FPMATH_MODE",
)
# With another value of these, the same code gives another trace.
TRACING_OPTIONS = (
    "jax_enable_x64",
    "jax_disable_jit",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
    "jax_high_dynamic_range_gumbel",
    "jax_softmax_custom_jvp",
)
_OPTIONS = (
    *TRACING_OPTIONS,
    "jax_use_shardy_partitioner",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_memory_fitting_level",
    "jax_enable_pgle",
    "jax_cpu_collectives_implementation",
)
_BACKEND, _GPU_LIBRARIES = "backend", "GPU libraries"
_GPU_LIBRARY = re.compile(r"nvidia[-_](cublas|cudnn|nccl|cuda[-_]nvcc)|jax[-_](cuda|rocm)")
# A run may have been recorded without these. They are then unknown, which is no change.
_OPTIONAL = (*_VARIABLES, *_OPTIONS, _BACKEND, _GPU_LIBRARIES, "tokamax")


def describe(mesh: Mesh, settings: Settings, source: object = None) -> Document:
    """The versions and devices of this attempt. All hosts call this together.

    Where the hosts differ, the value is a list of their different values.
    """
    decoder = {"pillow": pillow_version()} if folders_in(source) else {}
    everyone = hosts.gather("the environment", _of_this_host(mesh, settings) | decoder)
    found = {}
    for key in dict.fromkeys(key for host in everyone for key in host):
        values = {repr(host.get(key)): host.get(key) for host in everyone}
        distinct = [values[text] for text in sorted(values)]
        found[key] = distinct if len(distinct) > 1 else distinct[0]
    return found


def _of_this_host(mesh: Mesh, settings: Settings) -> Document:
    device = mesh.devices.flat[0]
    found: Document = {
        "device": device.device_kind,
        "devices": mesh.size,
        "hosts": jax.process_count(),
        "mesh": dict(mesh.shape),
        "processor": _processor(),
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "matmul precision": jax.config.values["jax_default_matmul_precision"],
        _BACKEND: " ".join(device.client.platform_version.split()),
        **{name: os.environ.get(name, "") for name in _VARIABLES},
        **{name: str(jax.config.values.get(name)) for name in _OPTIONS},
    }
    if check := dry_run.current():
        found["hosts"] = check.machines.hosts
        if check.machines.platform != "cpu":  # The layers trace other kernels here than there.
            found["device"] = "simulated"
    if device.platform == "gpu":
        installed = importlib.metadata.distributions()
        named = (f"{package.name} {package.version}" for package in installed)
        found[_GPU_LIBRARIES] = ", ".join(sorted(set(filter(_GPU_LIBRARY.match, named))))
    # Its version decides its block sizes. It is imported only by a run that asks for its kernels.
    if device.platform == "gpu" and "tokamax" in sys.modules:
        found["tokamax"] = sys.modules["tokamax"].__version__
    if settings.deterministic is False:
        found["deterministic"] = False
    if device.platform == "cpu":
        # XLA divides a sum among as many threads as it has cores.
        affinity = getattr(os, "sched_getaffinity", None)
        found["cores"] = len(affinity(0)) if affinity else os.cpu_count()
    for package in (*_PACKAGES, "orbax-checkpoint", "grain"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def changes(before: Document, now: Document, settings: Settings) -> list[Change]:
    """The differences between two environments that may change the rounding."""
    harmless = ("devices", "hosts", "mesh") if settings.same_on_any_device_count else ()
    unknown = {key for key in _OPTIONAL if key not in before}
    left_out = {*harmless, *unknown, step_record.KEY}
    return [change for change in drift.changes(before, now) if change.key not in left_out]


def same_code(before: Document, now: Document) -> bool:
    """Whether two attempts ran the same step, as far as they recorded it."""
    old, new = StepRecord.of(before), StepRecord.of(now)
    return not (old and new) or old.whole == new.whole or old.digests == new.digests


def repeats(environment: Document) -> bool:
    """Whether a step that is run again is meant to give the same bits."""
    return bool(environment.get("deterministic", True))


def warn_of_a_gpu_step(mesh: Mesh, settings: Settings) -> None:
    own_step = settings.deterministic is None and mesh.devices.flat[0].platform == "gpu"
    if settings.deterministic is False:
        log.info("deterministic mode is off: a resume keeps the order, but not the bits")
    elif own_step and "deterministic_ops" not in os.environ.get("XLA_FLAGS", ""):
        log.warning(
            "On a GPU, your step gives the same bits after a resume only in deterministic "
            "mode. Set XLA_FLAGS=--xla_gpu_deterministic_ops=true, or =false to hide this warning."
        )


def same_host_platform(before: Document, now: Document) -> bool:
    return all(before.get(key) == now.get(key) for key in _HOST)


def _processor() -> str:
    with contextlib.suppress(FileNotFoundError), open("/proc/cpuinfo") as info:
        if model := re.search(r"model name\s*: (.*)", info.read(4096)):
            return model[1]
    return platform.machine()
