"""One Weights & Biases run, however often the training is restarted. Needs `pip install wandb`.

jaxresume train configs/demo.yaml log.tracker=examples/wandb_tracker.py:track
"""

import contextlib
import os

import wandb

import jaxresume as jr


@contextlib.contextmanager
def track(run):
    options = {"name": os.path.basename(run.path), "config": dict(run.config)}
    # Not in a `with` block, which would record a preemption as a failure, with a traceback.
    session = wandb.init(id=run.id, resume="allow", **options)
    first_new_step = session.step  # Each read is a round trip to W&B's own process.

    def record(step, values):
        # After a crash, the lost steps are run again. W&B already has their values.
        if step >= first_new_step:
            session.log(values, step=step)

    exit_code = 1
    try:
        yield record
        exit_code = 0
    except jr.Preempted as stop:
        session.mark_preempting()
        exit_code = stop.exit_code  # With 0, W&B would take the run for finished.
        raise
    except jr.Stopped:
        exit_code = 0
        raise
    finally:
        session.finish(exit_code=exit_code)
