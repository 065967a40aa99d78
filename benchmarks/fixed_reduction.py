"""What `train.fixed_reduction` costs: a GPT's step time and memory beside the usual reduction."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from jaxresume.config.load import load
from jaxresume.data.sources import Arrays
from jaxresume.tasks import gpt
from jaxresume.tasks.data import TaskData
from jaxresume.training.program import Program

BATCH, MICROBATCH, ROUNDS = 32, 4, 9
TOKENS = np.random.default_rng(0).integers(0, 256, (BATCH, 129), np.int32)


class Contender:
    def __init__(self, devices: list[Any], fixed: bool) -> None:
        train = {"steps": 99, "microbatch_size": MICROBATCH, "fixed_reduction": fixed}
        config = {"run_dir": "-", "task": {"name": "gpt"}, "data": {"batch_size": BATCH}}
        task = gpt.make_task(TaskData("gpt", Arrays({"tokens": TOKENS}), None), 2, dropout=0.1)
        program = Program(task, load({**config, "train": train}), devices)
        batch = {"tokens": TOKENS, "example_mask": np.ones(BATCH, bool)}
        self.state, self.batch = (
            program.initial_state(),
            jax.device_put(batch, program.batch_sharding),
        )
        self.step = program.train_step(99).lower(self.state, self.batch).compile()

    def seconds(self) -> float:
        began = time.perf_counter()
        self.state, _ = jax.block_until_ready(self.step(self.state, self.batch))
        return time.perf_counter() - began


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    for count in sorted({1, min(2, jax.device_count())}):
        usual, fixed = (Contender(jax.devices()[:count], kind) for kind in (False, True))
        ratios = [fixed.seconds() / usual.seconds() for _ in range(ROUNDS + 1)][1:]
        memory = [one.step.memory_analysis().temp_size_in_bytes / 1e6 for one in (usual, fixed)]
        print(
            f"{count} x {jax.devices()[0].device_kind}: {statistics.median(ratios):.2f} x the time "
            f"({min(ratios):.2f} to {max(ratios):.2f}); working memory on each device "
            f"{memory[1]:.0f} MB, against {memory[0]:.0f} MB"
        )


if __name__ == "__main__":
    main()
