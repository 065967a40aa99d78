"""Time and peak memory of reading a model of 1.1 GB into eight devices. Needs 0.6 GB in TMPDIR.

The baseline reads with the `safetensors` package, and stacks and places one weight at a time.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure

LAYERS, INPUTS, OUTPUTS = 16, 2048, 4096
WEIGHTS = ("gate", "up")


def write_model(folder: str) -> None:
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    matrix = np.random.default_rng(0).random((OUTPUTS, INPUTS)).astype(ml_dtypes.bfloat16)
    tensors = {f"{layer}.{name}": matrix for name in WEIGHTS for layer in range(LAYERS)}
    save_file(tensors, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text("{}")


def read_model(folder: str, how: str) -> None:
    """Prints the seconds, and how far the peak of memory rose above that of the random model."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from safetensors import safe_open

    import jaxresume as jr

    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("fsdp", "tensor"))
    sharding = NamedSharding(mesh, PartitionSpec(None, "fsdp", "tensor"))
    make = jax.jit(lambda: jnp.ones((LAYERS, INPUTS, OUTPUTS)), out_shardings=sharding)
    params, model = jax.block_until_ready({name: make() for name in WEIGHTS}), jr.Pretrained(folder)
    before, began = _peak_megabytes(), time.perf_counter()
    if how == "ours":
        params = model.read_weights(params, lambda name: jr.StoredAs(f"{{layer}}.{name}", True))
    else:
        for name in WEIGHTS:
            params[name].delete()
            with safe_open(Path(folder, "model.safetensors"), "numpy") as file:
                stack = np.stack([file.get_tensor(f"{n}.{name}").T for n in range(LAYERS)])
            params[name] = jax.device_put(stack.astype(np.float32), sharding).block_until_ready()
            del stack
    jax.block_until_ready(params)
    print(json.dumps([time.perf_counter() - began, _peak_megabytes() - before]))


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    names = {"ours": "jr.Pretrained", "theirs": "safetensors, a weight at a time"}
    megabytes: dict[str, list[float]] = {name: [] for name in names.values()}
    with tempfile.TemporaryDirectory() as folder:
        # Each in a process of its own, since a peak never falls.
        subprocess.run([sys.executable, __file__, folder], check=True)

        def seconds(how: str) -> float:
            output = subprocess.check_output([sys.executable, __file__, folder, how], env=env)
            taken, peak = json.loads(output)
            megabytes[names[how]].append(peak)
            return float(taken)

        times = measure.in_turns(
            {name: lambda how=how: seconds(how) for how, name in names.items()}, 3
        )
    measure.report("Reading 1.1 GB of stacked weights into 8 devices", "s", times)
    measure.report("Peak memory beside the model", "MB", megabytes)


if __name__ == "__main__":
    [main, write_model, read_model][len(sys.argv) - 1](*sys.argv[1:])
