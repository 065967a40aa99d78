"""The drill's launches, one after another, and its verdict."""

import json
import random
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxresume.config.load import key_of, load
from jaxresume.data.ramp import Ramp
from jaxresume.errors import Refused, whole_number
from jaxresume.messages import log
from jaxresume.storage import files
from jaxresume.storage.files import PathLike
from jaxresume.tools import child
from jaxresume.tools.compare import compare
from jaxresume.tools.drill.trace import (
    END,
    Cause,
    Fault,
    Trace,
    first_fault,
    first_fault_in_reading,
    first_fault_up_to_rounding,
)
from jaxresume.tools.scratch import scratch_folder

_STEPS = 16
_FEWEST_STEPS = 9  # of a pipeline that ends sooner: enough for a kill in its third save
_MOST_READ, _READING_SECONDS = 20_000, 20  # of a pipeline alone, whichever comes first
_SHORT_RUN = (
    f"train.steps={_STEPS}",
    "train.epochs=null",
    "train.max_time=null",
    "train.notice=null",
    "train.on_spike=null",
    "checkpoint.every=null",
    "checkpoint.every_epochs=null",
    "checkpoint.keep_every_steps=null",
    "checkpoint.keep_last=2",
    "eval.every_steps=null",
    "eval.patience=null",
    "log={}",
)
_OWN_KEYS = ("run_dir", "checkpoint.every_steps", *map(key_of, _SHORT_RUN))
_EXITS = {None: 0, "SIGTERM": 75, "SIGKILL": -signal.SIGKILL}


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool


@dataclass(frozen=True)
class Verdict:
    passed: bool
    checks: list[Check]
    step: int | None = None  # the first that differs
    cause: Cause | None = None
    detail: str | None = None
    steps: int | None = None  # how many were trained, if it passed
    batches: int | None = None  # how many of a pipeline were then compared, with no training


def drill(
    config: PathLike | Mapping[str, object],
    overrides: Sequence[str] = (),
    *,
    devices: Sequence[int] = (),
    seed: int = 0,
    scratch: PathLike | None = None,
    on_check: Callable[[Check], None] = lambda _: None,
) -> Verdict:
    """Train a short copy of a run, kill it in several ways, and check that each resume is exact.

    The drill ends at the first check that fails.

    Args:
        config: A config file or a mapping, as for `train`.
        overrides: `key=value` strings, as for `train`.
        devices: Counts of simulated CPU devices to move the run between.
        seed: Chooses the steps at which the run is stopped.
        scratch: The folder to work in; by default the temporary folder.
        on_check: Called with each check as soon as it is done.
    """
    counts = [whole_number("A number of devices", count) for count in devices]
    if len(counts) > _STEPS:
        raise Refused(f"A drill has {_STEPS} steps, so give at most {_STEPS} counts of devices.")
    _warn_of_replaced(overrides)
    checks: list[Check] = []
    with scratch_folder("drill", scratch) as folder:
        launcher = _Launcher(config, overrides, Path(folder))
        for name, fault in _checks(launcher, counts, random.Random(seed)):
            checks.append(Check(name, fault is None))
            on_check(checks[-1])
            if fault:
                return Verdict(False, checks, fault.step, fault.cause, fault.detail)
    return Verdict(True, checks, steps=launcher.steps, batches=launcher.batches_read)


def _warn_of_replaced(overrides: Sequence[str]) -> None:
    for override in overrides:
        key = key_of(override)
        if key in _OWN_KEYS or key.partition(".")[0] in _OWN_KEYS:
            hint = " --scratch says where it works." if key == "run_dir" else ""
            log.warning(
                f"{override} has no effect: a drill sets that for its own run of {_STEPS} "
                f"steps.{hint}"
            )


def _checks(
    launch: "_Launcher", counts: list[int], chance: random.Random
) -> Iterator[tuple[str, Fault | None]]:
    launch.devices = counts[0] if counts else None
    baseline = launch("baseline", saves=False)
    if (steps := max(baseline.points)) < max(_FEWEST_STEPS, len(counts)):
        raise Refused(
            f"The pipeline has {steps} batches, and this drill needs "
            f"{max(_FEWEST_STEPS, len(counts))}. Repeat its data, or give it more."
        )
    # Compiled anew, as it would be on the machine that takes over.
    again = launch("again", saves=False, cached=False)
    yield "two baselines agree", first_fault(baseline, again, False) or launch.compare("again")
    shutil.rmtree(launch.folder / "again")

    def check(name: str, **stop: Any) -> tuple[str, Fault | None]:
        resumed = (launch.folder / "stopped").exists()
        return name, first_fault(baseline, launch("stopped", **stop), resumed)

    ends = [step for step, seen in baseline.points.items() if seen.ends_epoch]
    early = chance.choice([step for step in (2, 3, 4) if step not in ends] or [2])
    savings = [step for step in (12, 15) if step <= steps] or [_FEWEST_STEPS]
    latest = min(10, savings[0] - 1)
    late = chance.choice([step for step in ends if early + 2 <= step <= latest] or [latest])
    saving = chance.choice(savings)
    draft = chance.choice([f"/{saving}.saving", f"/{saving}.saving.orbax-checkpoint-tmp"])
    yield check(f"SIGTERM at step {early}", stop="SIGTERM", step=early)
    where = " at an epoch's end" * (late in ends)
    yield check(f"resume; SIGKILL at step {late}{where}", stop="SIGKILL", step=late)
    yield check(f"resume; SIGKILL while step {saving} is saved", stop="SIGKILL", rename=draft)
    damaged = _flip_a_bit(launch.folder / "stopped" / "checkpoints", chance)
    yield check(f"a bit flipped in checkpoint {damaged}; resume to the end")
    yield "the history and the evaluations are the baseline's", launch.compare("stopped")
    shutil.rmtree(launch.folder / "stopped")
    if baseline.is_pipeline:
        yield _check_the_pipeline_alone(launch, chance)

    before = None
    for number, launch.devices in enumerate(counts if len(counts) > 1 else [], 1):
        step = max(number, steps * number // len(counts))
        trace = launch("moved", stop="SIGTERM" if step < steps else None, step=step)
        name = f"on {launch.devices} devices, to step {step}"
        if launch.same_on_any_device_count:
            yield f"{name}: the same bits", first_fault(baseline, trace, resumed=False)
        else:
            fault = first_fault_up_to_rounding(baseline, trace, before)
            yield f"{name}: the same batches, and losses up to rounding", fault
        before = trace


def _check_the_pipeline_alone(
    launch: "_Launcher", chance: random.Random
) -> tuple[str, Fault | None]:
    whole = launch.read([], _MOST_READ, _READING_SECONDS)
    # The stops get further apart, so that most batches are read long after a stop.
    stops = [chance.randrange(4**power, 2 * 4**power) for power in range(1, 7)]
    resumed = launch.read(stops, len(whole), 3 * _READING_SECONDS)
    launch.batches_read = count = len(resumed) - resumed.count(END)
    name = f"the pipeline alone, resumed and not, over {count} batches"
    return name, first_fault_in_reading(whole, resumed, stops)


def _flip_a_bit(checkpoints: Path, chance: random.Random) -> int:
    step = files.numbered(files.resolve(checkpoints))[-1]
    arrays = max(checkpoints.glob(f"{step}/state/**/d/*"), key=lambda file: file.stat().st_size)
    with arrays.open("r+b") as file:
        at = file.seek(int(arrays.stat().st_size * chance.uniform(0.25, 0.75)))
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1 << chance.randrange(8)]))
    return step


class _Launcher:
    """Starts each launch in a new interpreter.

    A forked process would share its parent's random generators and hash seed.
    """

    def __init__(
        self, config: PathLike | Mapping[str, object], overrides: Sequence[str], folder: Path
    ) -> None:
        self.folder = folder
        self.devices: int | None = None
        self.batches_read: int | None = None
        self._first: Trace | None = None
        checked = load(config, [*overrides, *_SHORT_RUN, f"run_dir={folder}"])
        self.same_on_any_device_count = checked.train.fixed_reduction
        self._config = checked.model_dump(mode="json", exclude_unset=True)
        if (ramp := Ramp.of(checked.data.batch_ramp or {})) and ramp.steps[-1] > _STEPS:
            # Moved into the drill's few steps, each change right after a checkpoint.
            sizes = ramp.sizes
            self._config["data"]["batch_ramp"] = {1: sizes[0], 4: sizes[-2], 7: sizes[-1]}

    def __call__(
        self,
        run: str,
        *,
        saves: bool = True,
        cached: bool = True,
        stop: str | None = None,
        step: int | None = None,
        rename: str | None = None,
    ) -> Trace:
        path = self.folder / "trace.jsonl"
        path.unlink(missing_ok=True)
        config = {**self._config, "run_dir": str(self.folder / run)}
        config["checkpoint"] = {**config["checkpoint"], "every_steps": 3 if saves else None}
        order = {"config": config, "trace": str(path), "stop": stop, "step": step, "rename": rename}
        environment = self._env()
        if not cached:
            environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        done = child.run("jaxresume.tools.drill.launch", order, environment)
        trace = Trace.read(path)
        self._first = self._first or trace
        if trace and trace.is_pipeline and done.returncode == 0:
            return replace(trace, ran_out=True)
        # A resume on other data is refused before its first step, and the trace shows why.
        if (
            trace
            and self._first
            and (done.returncode == _EXITS[stop] or trace.data != self._first.data)
        ):
            return trace
        raise child.failure(done, "A launch of the drill")

    @property
    def steps(self) -> int:
        assert self._first
        return max(self._first.points)

    def read(self, stops: list[int], most: int, seconds: float) -> list[str]:
        """The digests of the pipeline's batches."""
        path = self.folder / "digests.json"
        order = {"output": str(path), "stops": stops, "most": most, "seconds": seconds}
        config = {**self._config, "run_dir": str(self.folder / "read")}
        done = child.run("jaxresume.tools.drill.reading", {"config": config, **order}, self._env())
        if done.returncode:
            raise child.failure(done, "A reading of the pipeline")
        return list(json.loads(path.read_text()))

    def _env(self) -> dict[str, str]:
        simulated = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(self.devices)}
        return simulated if self.devices else {}

    def compare(self, run: str) -> Fault | None:
        found = compare(self.folder / "baseline", self.folder / run)
        if parting := found.first_difference:
            detail = f"The history's {parting.what} is {parting.b} instead of {parting.a}."
            return Fault(parting.step, "data" if parting.what == "batch" else "step", detail)
        if found.compared < found.steps[0]:
            return Fault(found.compared + 1, "state", "The run ended before the baseline did.")
        return None
