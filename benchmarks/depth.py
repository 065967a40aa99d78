"""How long `llama` takes to trace and compile, with 32 layers and with 8."""

import time

import jax
import measure

from jaxresume.config.load import load
from jaxresume.tasks.find import find_family
from jaxresume.tools.plan import abstract


def compile_seconds(layers: int) -> float:
    """Processor time, from the config to the compiled train step."""
    jax.clear_caches()
    began = time.process_time()
    config = load(
        {
            "run_dir": "unused",
            "task": {"name": "llama", "layers": layers, "width": 512, "vocab_size": 32000},
            "data": {"batch_size": 4, "sequence_length": 1024},
            "train": {"steps": 100},
        }
    )
    task, _ = abstract.offline_task(config, find_family("llama"))
    step = abstract.abstract_step(task, config, jax.devices()[:1])
    step.function.lower(step.state, step.batch).compile()
    return time.process_time() - began


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    contenders = {"32 layers": lambda: compile_seconds(32), "8 layers": lambda: compile_seconds(8)}
    measure.report("Compiling llama's train step", "s", measure.in_turns(contenders, 3), "<= 1.3")


if __name__ == "__main__":
    main()
