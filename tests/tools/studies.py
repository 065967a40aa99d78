"""A folder of runs of every kind."""

import contextlib
import math

from jaxresume.errors import Diverged
from jaxresume.tools.fork import fork
from tests.support.loops import loop


def scores(by_step):
    def evaluate(state):
        loss = float(by_step[int(state["count"])])
        return {"loss": loss, "code/loss": loss + 1}

    return evaluate


def make_study(folder):
    loop(folder / "base", settings={"lr": 0.1}, evaluate=scores({3: 2, 6: 1, 9: math.nan}))
    fork(folder / "base", folder / "fork", 6)
    early = {"patience": 1, "best_metric": "code/loss", "best_mode": "max"}
    loop(folder / "early", settings={"lr": 0.2}, evaluate=scores({3: 3, 6: 2}), **early)
    loop(folder / "killed", settings={"lr": 0.3}, crash_at=8)
    (folder / "killed/attempts/1/end.json").unlink()
    loop(folder / "no-step", settings={"lr": 0.1}, crash_at=1)

    def spoil(run):
        if run.step > 3:
            run.log(loss=math.nan, skipped=True)

    with contextlib.suppress(Diverged):
        loop(folder / "diverged", settings={"lr": 9}, each=spoil, max_skipped_steps=2)
    return folder
