"""Compile attention for a target that is not here, and print each case's working memory."""

import json
import re
import sys

import jax
from jax.experimental import topologies
from jax.sharding import NamedSharding, PartitionSpec

from jaxresume.config.schema import MeshConfig
from jaxresume.tools.plan import targets
from jaxresume.training import axes, mesh
from tests.support.attention import inputs, with_gradients


def main(target, kernel, cases):
    devices = list(topologies.get_topology_desc(**targets.find(target).topology()).devices)
    grid = mesh.build(MeshConfig(), devices)
    everywhere = NamedSharding(grid, PartitionSpec())
    options = {"xla_gpu_deterministic_ops": True} if devices[0].platform == "gpu" else {}
    for case in json.loads(cases):
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), inputs(*case)
        )
        with axes.on(grid), jax.default_device(devices[0]):
            lowered = with_gradients(kernel).lower(*shapes)
        compiled = lowered.compile(options)
        memory = compiled.memory_analysis()
        size = memory.temp_size_in_bytes + memory.output_size_in_bytes
        is_mosaic = bool(re.search("@(mosaic_gpu|tpu_custom_call)", lowered.as_text()))
        print(json.dumps({"bytes": size, "is_mosaic": is_mosaic}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
