"""A loop on several hosts, which makes one run for each plan and prints how each ended.

A plan has, for each host, its number of "records"; and perhaps "stop" or "fail" as [host, step],
"wide" as [host, step] for a batch of another shape, "slow" likewise, or "same" for the same rows.
"""

import json
import signal
import sys
import time

import grain
import jax
import numpy as np

import jaxresume as jr
from tests.support.loops import make_state, step
from tests.support.pipelines import ONE_THREAD, with_mask


def follow(directory, plan):
    host = jax.process_index()
    first = 0 if plan.get("same") else 1000 * host

    def finish(ids):
        here = [host, (ids[0] - first) // 4 + 1]
        if here == plan.get("fail"):
            raise RuntimeError("a bad record")
        time.sleep(1.5 * (here == plan.get("slow")))
        return {**with_mask(ids), "more": np.zeros((len(ids), 1 + (here == plan.get("wide"))))}

    def pipeline(size):
        ids = grain.MapDataset.range(first, first + size)
        return ids.batch(4).map(finish).to_iter_dataset(ONE_THREAD)

    def evaluate(_):
        return {"batches": len(list(run.batches(pipeline(8 + 4 * host))))}

    with jr.Run(directory, make_state, pipeline(plan["records"][host]), evaluate=evaluate) as run:
        for batch in run:
            run.state, loss = step(run.state, batch)
            run.log(loss=loss)
            if [host, run.step] == plan.get("stop"):
                signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    coordinator, count, number, plans = sys.argv[1:]
    jr.connect(coordinator, int(count), int(number))
    for directory, plan in json.loads(plans):
        try:
            follow(directory, plan)
            print("ended: finished")
        except (Exception, jr.Preempted) as error:
            print("ended:", type(error).__name__, error)
