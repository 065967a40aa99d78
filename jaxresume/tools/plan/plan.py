"""What a config would need on a TPU slice or on GPUs."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxresume.config.load import load
from jaxresume.storage.files import PathLike
from jaxresume.tools import child
from jaxresume.tools.plan import targets


@dataclass(frozen=True)
class Plan:
    target: str
    chips: int
    parameters: int
    checkpoint_bytes: int
    flops_per_step: int  # in matrix products and convolutions, over all chips
    chip_bytes: int  # the memory that each chip offers
    assumption: str | None = None
    divides: bool = False  # whether the mesh and the batch suit the number of chips
    mesh: dict[str, int] | None = None
    bytes_per_chip: int | None = None  # the memory that the step needs on each chip
    fits: bool = False
    problem: str | None = None


def plan(
    config: PathLike | Mapping[str, object], target: str, overrides: Sequence[str] = ()
) -> Plan:
    """Compile the config's train step for `target`, such as v5e-16, and report what it needs."""
    hardware = targets.find(target)
    values = load(config, overrides).model_dump(mode="json", exclude_unset=True)
    hardware.require_compiler()
    with tempfile.TemporaryDirectory(prefix="jaxresume-plan-") as folder:
        environment = {
            "JAX_PLATFORMS": "cpu",
            "HF_HUB_OFFLINE": "1",
            **hardware.environment(folder),
        }
        file = Path(folder, "plan.json")
        arguments = {"values": values, "target": hardware.name, "file": str(file)}
        ended = child.run("jaxresume.tools.plan.compiler", arguments, environment)
        if ended.returncode:
            raise child.failure(ended, "The compiler")
        return Plan(**json.loads(file.read_text()))
