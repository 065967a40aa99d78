"""What a config would need on a TPU slice."""

import importlib.util
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxresume import extras
from jaxresume.config.load import load
from jaxresume.storage.files import PathLike
from jaxresume.tools import child
from jaxresume.tools.plan import slices


@dataclass(frozen=True)
class Plan:
    target: str
    chips: int
    parameters: int
    checkpoint_bytes: int
    flops_per_step: int  # in matrix products and convolutions, over all chips
    chip_bytes: int
    assumption: str | None = None
    divides: bool = False
    mesh: dict[str, int] | None = None
    bytes_per_chip: int | None = None
    fits: bool = False
    problem: str | None = None


def plan(
    config: PathLike | Mapping[str, object], target: str, overrides: Sequence[str] = ()
) -> Plan:
    tpu = slices.find(target)
    values = load(config, overrides).model_dump(mode="json", exclude_unset=True)
    if importlib.util.find_spec("libtpu") is None:
        raise extras.missing("plan needs the TPU compiler, which runs on x86-64 Linux", "tpu")
    with tempfile.TemporaryDirectory(prefix="jaxresume-plan-") as folder:
        environment = {
            "JAX_PLATFORMS": "cpu",
            "HF_HUB_OFFLINE": "1",
            # With these three, libtpu has nothing to ask the cloud's metadata server.
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ACCELERATOR_TYPE": tpu.name.replace("v5e", "v5litepod"),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
            "TPU_LOG_DIR": folder,
        }
        file = Path(folder, "plan.json")
        arguments = {"values": values, "target": tpu.name, "file": str(file)}
        ended = child.run("jaxresume.tools.plan.compiler", arguments, environment)
        if ended.returncode:
            raise child.failure(ended, "The compiler")
        return Plan(**json.loads(file.read_text()))
