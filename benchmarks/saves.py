"""What a save and a restore cost, beside stock Orbax.

The pause is the time that the loop loses: the save's call and the next step, less an ordinary step.
On a CPU stock Orbax keeps views of the state, so it is that next step which pays for the copy. The
two hosts are processes on this machine.
"""

import argparse
import contextlib
import itertools
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import managers
import measure
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxresume as jr
from jaxresume.checkpoint.reading import read
from jaxresume.storage import files

PARTS = ("pause", "durable", "restore")
STOCK = "stock Orbax, uncompressed"
# Steps between saves. The loop is held after each save until that is durable.
APART = 4

State = dict[str, jax.Array]


class Cost(NamedTuple):
    pause: float
    durable: float
    processor: float


def make_state(options: argparse.Namespace) -> State:
    rows = options.megabytes * 10**6 // 4 // options.leaves // 256 * 2
    spec = PartitionSpec() if options.replicated else PartitionSpec("rows")
    sharding = NamedSharding(Mesh(jax.devices(), ("rows",)), spec)
    values = np.random.default_rng(0).random((rows, 128), np.float32)
    first = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    return {f"w{n}": first + n for n in range(options.leaves)}


@jax.jit(donate_argnums=0)
def step(state: State) -> State:
    return jax.tree.map(lambda x: x * 0.999, state)


def ours(folder: Path, state: State) -> Iterator[Cost]:
    stream = jr.Stream({"x": np.arange(64)}, batch_size=8)
    with jr.Run(folder, state, stream, every_steps=APART, every_epochs=None, keep_last=None) as run:
        began = used = ordinary = 0.0
        for _ in run:
            run.state = jax.block_until_ready(step(run.state))
            took = time.perf_counter() - began
            if run.step % APART == 0:
                ordinary = took
            elif run.step % APART == 1 and run.step > 1:
                pause, saved = took - ordinary, folder / f"checkpoints/{run.step - 1}"
                while not saved.exists():
                    time.sleep(0.005)
                cost = Cost(pause, time.perf_counter() - began, time.process_time() - used)
                shutil.rmtree(folder / f"checkpoints/{run.step - 1 - APART}", ignore_errors=True)
                os.sync()
                yield cost
            began, used = time.perf_counter(), time.process_time()


def stock(folder: Path, state: State, compress: bool) -> Iterator[Cost]:
    with managers.manager(folder, compress) as manager:
        for number in itertools.count(1):
            for _ in range(APART - 1):
                began = time.perf_counter()
                state = jax.block_until_ready(step(state))
                ordinary = time.perf_counter() - began
            # On many hosts a loop's steps keep them together. These steps exchange nothing.
            ocp.multihost.sync_global_processes(f"{folder.name} {number}")
            began, used = time.perf_counter(), time.process_time()
            manager.save(number, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state)))
            state = jax.block_until_ready(step(state))
            pause = time.perf_counter() - began - ordinary
            manager.wait_until_finished()
            cost = Cost(pause, time.perf_counter() - began, time.process_time() - used)
            if number > 1:
                manager.delete(number - 1)
            os.sync()
            yield cost


def saving(
    folder: Path, options: argparse.Namespace, rivals: dict[str, bool], rounds: int
) -> dict[str, list[Cost]]:
    """`rivals` says of each whether it compresses."""
    loops = {"jaxresume": ours(folder / "ours", make_state(options))}
    loops |= {name: stock(folder / name, make_state(options), x) for name, x in rivals.items()}
    with contextlib.ExitStack() as cleanup:
        for loop in loops.values():
            cleanup.callback(loop.close)
        return measure.in_turns({name: loop.__next__ for name, loop in loops.items()}, rounds)


def pausing(folder: Path, options: argparse.Namespace, what: str) -> None:
    """As one of two hosts. Stock Orbax compresses by default, which can shorten its pause."""
    jr.connect(options.coordinator, 2, options.host)
    rivals = {STOCK: False, "stock Orbax, compressed": True}
    costs = saving(folder, options, rivals, options.rounds)
    if options.host == 0:
        times = {name: [x.pause * 1000 for x in each] for name, each in costs.items()}
        measure.report(f"The pause of a save on 2 hosts, {what}", "ms", times, "<= 0.3", "<= 0.3")


def start_two_hosts(folder: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, *sys.argv, f"--folder={folder}", f"--coordinator={address}"]
    alone = {**os.environ, "JAX_PLATFORMS": "cpu"}
    hosts = [subprocess.Popen([*command, f"--host={n}"], env=alone) for n in range(2)]
    codes = [host.wait() for host in hosts]
    if any(codes):
        sys.exit("A host failed.")


def restoring(folder: Path, options: argparse.Namespace, what: str) -> None:
    like = jax.tree.map(ocp.utils.to_shape_dtype_struct, make_state(options))
    saved = max((folder / "ours/checkpoints").iterdir(), key=lambda path: int(path.name))
    path, shardings = files.resolve(saved), {name: leaf.sharding for name, leaf in like.items()}
    wanted = ocp.args.Composite(state=managers.restoring(like))
    with managers.manager(folder / STOCK, compress=False) as manager:
        ways = {
            "jaxresume, verified": lambda: read.restore(path, read.check(path), like, shardings),
            STOCK: lambda: manager.restore(None, args=wanted).state,
        }
        timed = {
            name: lambda way=way: measure.seconds(lambda: jax.block_until_ready(way()))
            for name, way in ways.items()
        }
        results = measure.in_turns(timed, 2 * options.rounds)
    measure.report(f"Restore from the page cache, {what}", "s", results, "<= 1.0")


def main(options: argparse.Namespace) -> None:
    what = f"{options.megabytes} MB in {options.leaves} leaves"
    if options.coordinator:
        pausing(options.folder, options, what)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "pause" in options.only:
            (folder / "hosts").mkdir()
            start_two_hosts(folder / "hosts")
            shutil.rmtree(folder / "hosts")
        if {"durable", "restore"} & {*options.only}:
            rounds = options.rounds if "durable" in options.only else 0
            costs = saving(folder, options, {STOCK: False}, rounds)
        if "durable" in options.only:
            times = {name: [x.durable for x in each] for name, each in costs.items()}
            measure.report(f"Save until durable, {what}", "s", times, "<= 1.1")
            if options.processor:
                times = {name: [x.processor for x in each] for name, each in costs.items()}
                measure.report("Processor time of that save and one step", "s", times)
        if "restore" in options.only:
            restoring(folder, options, what)


if __name__ == "__main__":
    logging.getLogger("jaxresume").setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each wait for a stock save.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--leaves", type=int, default=36)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--replicated", action="store_true", help="do not shard the state")
    parser.add_argument("--processor", action="store_true", help="show processor time too")
    for name, kind in (("--coordinator", str), ("--host", int), ("--folder", Path)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    main(parser.parse_args())
