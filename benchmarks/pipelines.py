"""What `Run` adds to each step on a pipeline of the user's own, beside a bare loop over it.

The bare loop has Grain's own prefetch thread, which also puts the batches on the device. It saves
nothing, keeps no history and takes no digests. Starting and the last save are not timed.
"""

import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

import grain
import jax
import jax.numpy as jnp
import numpy as np
from measure import in_turns, report

import jaxresume as jr

ROWS, WIDTH, WARM_UP = 64, 256, 10
DATA = np.random.default_rng(0).normal(size=(4096, WIDTH)).astype(np.float32)


def in_grain() -> grain.IterDataset:
    numbers = grain.MapDataset.range(len(DATA)).shuffle(seed=0).repeat()
    records = numbers.to_iter_dataset(grain.ReadOptions(num_threads=0)).filter(lambda n: n % 10)
    return records.batch(ROWS).map(lambda rows: {"x": DATA[rows]})


class Buffered:
    """Its state holds a buffer of 4 MiB, as a shuffle that resumes exactly must."""

    def __init__(self) -> None:
        self.state = {"buffer": DATA.copy(), "given": 0}

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        while True:
            self.state["given"] += 1
            yield {"x": DATA[self.state["given"] % 1000 :][:ROWS]}

    def state_dict(self) -> dict[str, object]:
        return self.state

    def load_state_dict(self, state: dict[str, object]) -> None:
        self.state = state


def make_step(layers: int) -> Callable[..., tuple[jax.Array, jax.Array]]:
    def loss_of(weights: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.mean(jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0] ** 2)

    @jax.jit(donate_argnums=0)
    def step(weights: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch["x"])
        return weights - 1e-3 * gradients, loss

    return step


def compare(title: str, make: Callable[[], Iterable[object]], layers: int, steps: int) -> None:
    step = make_step(layers)

    def weights() -> jax.Array:
        return jnp.tile(jnp.eye(WIDTH), (layers, 1, 1))

    def milliseconds(losses: Iterator[jax.Array]) -> float:
        jax.block_until_ready([next(losses) for _ in range(WARM_UP)])
        began = time.perf_counter()
        jax.block_until_ready([next(losses) for _ in range(steps)])
        return 1000 * (time.perf_counter() - began) / steps

    def bare() -> Iterator[jax.Array]:
        state, batches = weights(), make()
        if isinstance(batches, grain.IterDataset):
            placed = batches.map(jax.device_put)
            batches = grain.experimental.ThreadPrefetchIterDataset(placed, prefetch_buffer_size=3)
        for batch in batches:
            state, loss = step(state, batch)
            yield loss

    def in_a_run() -> float:
        def losses() -> Iterator[jax.Array]:
            for batch in run:
                state, loss = step(run.state["w"], batch)
                run.state = {"w": state}
                run.log(loss=loss)
                yield loss

        with (
            tempfile.TemporaryDirectory() as folder,
            jr.Run(folder, {"w": weights()}, make()) as run,
        ):
            return milliseconds(losses())

    results = in_turns({"Run": in_a_run, "a bare loop": lambda: milliseconds(bare())}, rounds=7)
    report(title, "ms a step", results)


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    compare("Grain with a filter, and a tiny step", in_grain, layers=1, steps=500)
    compare("Grain with a filter, and a step of 64 layers", in_grain, layers=64, steps=40)
    compare("A state of 4 MiB, and a step of 64 layers", Buffered, layers=64, steps=40)
