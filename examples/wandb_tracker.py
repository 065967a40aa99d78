"""One Weights & Biases run, however often the training is restarted. Needs `pip install wandb`.

jaxresume train configs/demo.yaml log.tracker=examples/wandb_tracker.py:track
"""

import contextlib
import os

import wandb


@contextlib.contextmanager
def track(run):
    options = {"name": os.path.basename(run.path), "config": dict(run.config)}
    with wandb.init(id=run.id, resume="allow", **options) as session:

        def record(step, values):
            # The steps that a crash lost come again, with the same values.
            if step >= session.step:
                session.log(values, step=step)

        yield record
