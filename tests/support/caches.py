"""One of several hosts, which asks whether they share folders, and whether its cache stays on."""

import sys

import jax

import jaxresume as jr
from jaxresume.run.resume import compiled

if __name__ == "__main__":
    coordinator, count, number, folder = sys.argv[1:]
    jr.connect(coordinator, int(count), int(number))
    answers = [compiled.is_shared(f"{folder}/{name}") for name in ("shared", number)]
    jax.config.update("jax_compilation_cache_dir", f"{folder}/{number}")
    compiled.use_one_cache_or_none()
    print(*answers, jax.config.values["jax_enable_compilation_cache"])
