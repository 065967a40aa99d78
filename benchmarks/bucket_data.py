"""A terabyte of tokens in a bucket, read in place, with 50 ms added to each request.

The bucket is the mock in computed_bucket.py, in a process of its own. Each measurement is a new
process. Nothing leaves this machine.
"""

import asyncio
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import computed_bucket

OBJECTS, OBJECT_BYTES = 4000, 250_000_000
TOKENS, BATCH = 4096, 64  # in a record of 8 KiB, and records in a batch
RECORDS = 20_000
BARE_AT_ONCE = 512


def bucket(objects):
    return f"n{objects}-s{OBJECT_BYTES}"


def counts():
    with urllib.request.urlopen(f"{os.environ['AWS_ENDPOINT_URL']}/counts") as answer:
        return json.load(answer)


def train(scheme, objects, directory, records):
    """A `Run` that only adds up its batches, until it has had so many records."""
    import jax
    import jax.numpy as jnp

    import jaxresume as jr

    url = f"{scheme}://{bucket(objects)}/*.bin"
    stream = jr.Stream(url, batch_size=BATCH, sequence_length=TOKENS - 1, format="uint16")
    step = jax.jit(lambda state, batch: {"w": state["w"] + batch["tokens"].sum()})
    steps, result = int(records) // BATCH, {}
    with jr.Run(directory, {"w": jnp.zeros(1)}, stream, steps=steps) as run:
        for number, batch in enumerate(run):
            run.state = step(run.state, batch)
            now, processor = time.perf_counter(), time.process_time()
            if number == 0:
                result["first batch"], began = time.time(), (now, processor)
                result["CPU s"] = processor
    result["records/s"] = number * BATCH / (now - began[0])
    result["CPU ms a record"] = 1e3 * (processor - began[1]) / (number * BATCH)
    result["used"] = (number + 1) * BATCH * TOKENS * 2
    return result


def bare(objects):
    """obstore alone, with as many requests in flight as it gains from."""
    from obstore.store import S3Store

    store = S3Store(bucket(objects), client_options={"allow_http": True})

    async def read(left):
        for _ in left:
            name = f"{random.randrange(int(objects)):05}.bin"
            start = random.randrange(OBJECT_BYTES - 2 * TOKENS)
            await store.get_range_async(name, start=start, length=2 * TOKENS)

    async def read_all():
        left = iter(range(RECORDS))
        await asyncio.gather(*(read(left) for _ in range(BARE_AT_ONCE)))

    began, processor = time.perf_counter(), time.process_time()
    asyncio.run(read_all())
    return {
        "records/s": RECORDS / (time.perf_counter() - began),
        "CPU ms a record": 1e3 * (time.process_time() - processor) / RECORDS,
    }


def measure(*arguments):
    before, began = counts(), time.time()
    command = [sys.executable, __file__, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}{' '.join(command)} ended with code {done.returncode}")
    result = json.loads(done.stdout)
    if "used" in result:
        result["first batch"] -= began
        result["fetched"] = counts()[1] - before[1]
    return result


def show(name, value, unit, sign="", bound=0):
    holds = value <= bound if sign == "<=" else value >= bound
    target = f"  target {sign} {bound:,}: {'holds' if holds else 'MISSED'}" if sign else ""
    print(f"  {name:48}{value:,.{0 if value >= 100 else 2}f} {unit}{target}", flush=True)


def report(scheme, folder):
    new = measure("train", scheme, OBJECTS, folder / "run", RECORDS)
    resumed = measure("train", scheme, OBJECTS, folder / "run", RECORDS + 20 * BATCH)
    larger = measure("train", scheme, 10 * OBJECTS, folder / "larger", 20 * BATCH)
    baseline = measure("bare", OBJECTS)
    print(f"\n{scheme}://, 1 TB in {OBJECTS:,} objects")
    show("first batch, from the process's start", new["first batch"], "s", "<=", 10)
    show("first batch of a resume", resumed["first batch"], "s", "<=", 10)
    show("  processor time", resumed["CPU s"], "s")
    show("peak memory", max(new["MB"], resumed["MB"]), "MB", "<=", 1000)
    show("peak memory, 10 TB in 40,000 objects", larger["MB"], "MB")
    show("records of 8 KiB", new["records/s"], "a second", ">=", 2500)
    show("  bare obstore, from S3", baseline["records/s"], "a second")
    show("processor time, with the Run's own", new["CPU ms a record"], "ms a record")
    show("  bare obstore, from S3", baseline["CPU ms a record"], "ms a record")
    show(
        "bytes fetched over bytes used, with the start", new["fetched"] / new["used"], "", "<=", 1.1
    )


def main():
    command = [sys.executable, computed_bucket.__file__, "0.05"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mock:
        os.environ.update(computed_bucket.environment(int(mock.stdout.readline())))
        for scheme in sys.argv[1:] or ("gs", "s3"):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XDG_CACHE_HOME"] = folder
                report(scheme, Path(folder))


if __name__ == "__main__":
    if role := {"train": train, "bare": bare}.get("".join(sys.argv[1:2])):
        measured = role(*sys.argv[2:])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(json.dumps({**measured, "MB": peak}), flush=True)
        if role is bare:
            os._exit(0)  # obstore's own threads may still call into Python while it shuts down.
    else:
        main()
