"""Write out the state that a resume holds before its first step: CONFIG RUN OUT."""

import sys
import time

import jax
import numpy as np

from jaxresume.checkpoint.leaves import named
from jaxresume.job import prepare
from jaxresume.trainer import set_up

if __name__ == "__main__":
    config, run_dir, out = sys.argv[1:]
    with set_up(prepare(config, [f"run_dir={run_dir}"]), time.monotonic()).run as run:
        leaves = named(run.state)
        assert all(leaf.sharding.device_set == set(jax.devices()) for leaf in leaves.values())
        np.savez(out, **leaves)
