"""The TPU compiler, in a process of its own: it reads its settings once, as it is loaded."""

import dataclasses
import json
import re
from pathlib import Path

import jax
from jax.experimental import topologies

from jaxresume.checkpoint import leaves
from jaxresume.config.load import load
from jaxresume.errors import Refused
from jaxresume.tasks import init_from
from jaxresume.tasks.find import find_family
from jaxresume.tools import child
from jaxresume.tools.plan import abstract, slices
from jaxresume.tools.plan.plan import Plan
from jaxresume.training import flops, hardware

_TOO_LARGE = re.compile(r"(?:Used|HLO temporaries \()\s*([\d.]+)([KMGT])")


def compile_for(values: dict[str, object], target: str) -> Plan:
    config, tpu = load(values), slices.find(target)
    family = find_family(config.task.name)
    config = init_from.with_pretrained_shape(config, family)
    task, assumption = abstract.offline_task(config, family)
    alone = abstract.abstract_step(task, abstract.on_one_device(config), jax.devices("cpu")[:1])
    plan = Plan(
        target=tpu.name,
        chips=tpu.chips,
        parameters=sum(leaf.size for leaf in jax.tree.leaves(alone.state["params"])),
        checkpoint_bytes=leaves.total_bytes(alone.state),
        flops_per_step=flops.count(alone.function.trace(alone.state, alone.batch).jaxpr.jaxpr),
        chip_bytes=tpu.memory,
        assumption=assumption,
    )
    try:
        step = abstract.abstract_step(task, config, _devices(tpu))
    except Refused as error:
        return dataclasses.replace(plan, problem=str(error))
    advice = hardware.memory_advice(config, tpu.chips, task.memory_advice)
    mesh = dict(next(iter(step.batch.values())).sharding.mesh.shape)
    plan = dataclasses.replace(plan, divides=True, mesh=mesh)
    try:
        memory = step.function.lower(step.state, step.batch).compile().memory_analysis()
    except Exception as error:
        if not hardware.is_out_of_memory(error):
            raise
        used = _TOO_LARGE.search(str(error))
        needed = used and int(float(used[1]) * 1024 ** " KMGT".index(used[2]))
        return dataclasses.replace(plan, bytes_per_chip=needed, problem=advice)
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    needed = held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    problem = None if needed <= tpu.memory else advice
    return dataclasses.replace(plan, bytes_per_chip=needed, fits=not problem, problem=problem)


def _devices(tpu: slices.Slice) -> list[jax.Device]:
    options: dict[str, object] = {"chip_config_name": "megacore"} if tpu.megacore else {}
    if tpu.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    return list(topologies.get_topology_desc(tpu.topology, "tpu", **options).devices)


def _answer(values: dict[str, object], target: str, file: str) -> None:
    Path(file).write_text(json.dumps(vars(compile_for(values, target))))


if __name__ == "__main__":
    child.serve(_answer)
