"""A loop of one's own, which makes one run for each plan, and prints the step where each ended.

A plan maps a place to what one host does there: `{"step 4": [0, "finish"]}`. The host may be "all".
The places are "before", "step N", "evaluation N", "tracker exit" and "after". Its other keys are
"epochs", "evaluates", and "catch", which goes on after a RuntimeError.
"""

import contextlib
import json
import sys

import jax

import jaxresume as jr
from jaxresume.tools import requests
from tests.support import faults
from tests.support.loops import make_state, make_stream, step


def follow(directory, plan):
    def visit(place):
        host, *actions = plan.get(place, [None])
        for action in actions if host in ("all", jax.process_index()) else ():
            if action == "finish":
                run.finish()
            elif action == "exit":
                sys.exit()
            elif action == "shutdown":
                jax.distributed.shutdown()
            elif action == "stop":
                requests.stop(directory, wait=False)
            else:
                faults.act(action)

    def evaluate(_):
        visit(f"evaluation {run.step}")
        return {"loss": 1.0}

    @contextlib.contextmanager
    def tracker(_):
        try:
            yield lambda *_: None
        finally:
            visit("tracker exit")
            print("the tracker is closed", file=sys.stderr)

    visit("before")
    stream = make_stream(30, batch_size=6, epochs=plan.get("epochs", 2))
    options = {"evaluate": evaluate} if plan.get("evaluates", True) else {}
    with jr.Run(directory, make_state, stream, tracker=tracker, **options) as run:
        for batch in run:
            run.state, loss = step(run.state, batch)
            run.log(loss=loss)
            visit(f"step {run.step}")
    visit("after")
    print(f"ended {directory} at {run.step}", file=sys.stderr)


if __name__ == "__main__":
    coordinator, count, number, timeouts, plans = sys.argv[1:]
    jr.connect(coordinator, int(count), int(number), **json.loads(timeouts))
    for directory, plan in json.loads(plans):
        with contextlib.suppress(*[RuntimeError] * plan.get("catch", False)):
            follow(directory, plan)
