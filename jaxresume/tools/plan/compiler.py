"""Compile the train step for the target, and work out its memory.

This module runs in its own process, because a compiler reads its environment variables only once,
when it is loaded.
"""

import contextlib
import dataclasses
import json
import re
from pathlib import Path

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from jaxresume.checkpoint import leaves
from jaxresume.config.load import load
from jaxresume.config.schema import Config
from jaxresume.errors import Refused
from jaxresume.tasks.find import BUILT_IN, find_family
from jaxresume.tasks.layers import attention
from jaxresume.tools import child
from jaxresume.tools.plan import abstract, targets
from jaxresume.tools.plan.plan import Plan
from jaxresume.training import axes, flops, hardware

_TOO_LARGE = re.compile(r"(?:Used|HLO temporaries \()\s*([\d.]+)([KMGT])")


def compile_for(values: dict[str, object], name: str) -> Plan:
    config, target = load(values), targets.find(name)
    family = find_family(config.task.name)
    config, shape_note = abstract.offline_shape(config, family)
    task, data_note = abstract.offline_task(config, family)
    alone = abstract.abstract_step(task, abstract.on_one_device(config), jax.devices("cpu")[:1])
    plan = Plan(
        target=target.name,
        chips=target.chips,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(alone.state["params"])),
        checkpoint_bytes=leaves.total_bytes(alone.state),
        flops_per_step=flops.count(alone.function.trace(alone.state, alone.batch).jaxpr.jaxpr),
        chip_bytes=target.memory,
        assumption=" ".join(filter(None, (shape_note, data_note, target.note))) or None,
    )
    devices = list(topologies.get_topology_desc(**target.topology()).devices)
    try:
        step = abstract.abstract_step(task, config, devices)
    except Refused as error:
        return dataclasses.replace(plan, problem=str(error))
    mesh = jax.tree.leaves(step.state)[0].sharding.mesh
    _require_kernel(config, mesh)
    needed = _bytes_per_chip(step, devices[0])
    fits = needed.compiles and needed.size is not None and needed.size <= target.memory
    return dataclasses.replace(
        plan,
        divides=True,
        mesh=dict(mesh.shape),
        bytes_per_chip=needed.size,
        fits=fits,
        problem=None if fits else hardware.memory_advice(config, target.chips, task.memory_advice),
    )


@dataclasses.dataclass(frozen=True)
class _Memory:
    size: int | None
    compiles: bool


def _bytes_per_chip(step: abstract.AbstractStep, device: jax.Device) -> _Memory:
    # tokamax asks the default device which kind of card it is.
    is_gpu = device.platform == "gpu"
    with jax.default_device(device) if is_gpu else contextlib.nullcontext():
        lowered = step.function.lower(step.state, step.batch)
    try:
        memory = lowered.compile().memory_analysis()
    except Exception as error:
        if not hardware.is_out_of_memory(error):
            raise
        used = _TOO_LARGE.search(str(error))
        size = int(float(used[1]) * 1024 ** " KMGT".index(used[2])) if used else None
        return _Memory(size, compiles=False)
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    size = held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return _Memory(size, compiles=True)


def _require_kernel(config: Config, mesh: Mesh) -> None:
    """Refuse the attention kernel that the trainer would refuse on the target."""
    kernel = getattr(config.task, "attention", None) if config.task.name in BUILT_IN else None
    if kernel == "cudnn":
        raise Refused(
            "plan cannot compile task.attention=cudnn, which needs a real card. Add "
            "task.attention=auto to plan with another kernel."
        )
    if kernel:
        with axes.on(mesh):
            attention.require_usable(kernel, config)


def _answer(values: dict[str, object], target: str, file: str) -> None:
    Path(file).write_text(json.dumps(vars(compile_for(values, target))))


if __name__ == "__main__":
    child.serve(_answer)
