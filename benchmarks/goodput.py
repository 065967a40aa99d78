"""Time lost to preemption, beside the stock script at its best interval. About 25 minutes.

Both train a state of 500 MB through the same seeded lives, taking turns life by life. Each life has
an empty HOME, and the compilation cache of the lives before it. Half of them end with a notice.
Lost time is the time that the machine was held, less the steps that were kept, each at the pace of
that life's own undisturbed steps.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from lives import NOTICE_SECONDS, Life, Trainer

from jaxresume.tools.status import status

TARGET = 0.5
CANDIDATE_SECONDS = (2, 3, 4, 6, 8, 10, 12, 15, 20, 25, 30, 45, 60)
HEAD = f"{'lost':>8}{'start-up':>10}{'saves':>8}{'made again':>12}"


@dataclass(frozen=True)
class Lost:
    """Seconds. `saves` is all the rest: pauses, slower steps, and a stop's save and exit."""

    startup: float = 0.0
    saves: float = 0.0
    again: float = 0.0

    @property
    def total(self) -> float:
        return self.startup + self.saves + self.again

    def __add__(self, other: "Lost") -> "Lost":
        return Lost(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        return f"{self.total:8.1f}{self.startup:10.1f}{self.saves:8.1f}{self.again:12.1f}"


def lost_in(life: Life, pace: float) -> Lost:
    startup = life.until_first_step - pace * (life.made > 0)
    again = (life.made - life.kept) * pace
    return Lost(startup, life.held - life.kept * pace - startup - again, again)


@dataclass(frozen=True)
class StockCosts:
    startups: list[float]  # of the first life, the second, and each later one
    pace: float
    save_cost: float
    save_seconds: float


def measure_stock(folder: Path, saves: int) -> StockCosts:
    trainer = Trainer(folder, every_steps=1)
    lives = [trainer.live(600, last_step=step) for step in (1, 2)]
    trainer.every_steps = 25
    lives.append(trainer.live(600, last_step=25 * (saves + 1) - 1))
    steps, pace = lives[-1].steps, lives[-1].pace
    assert pace, "no step ran without a save beside it"
    seconds = sum(step.seconds for step in steps if step.saving) / saves
    cost = max(0.0, sum(step.seconds - pace for step in steps[3:]) / saves)
    return StockCosts([life.until_first_step - pace for life in lives], pace, cost, seconds)


def replay(costs: StockCosts, schedule: Sequence[float], every: int) -> Lost:
    """What stock would lose: the mean over paces within a tenth, since the machine drifts so."""
    paces, total = [costs.pace * (1 + percent / 100) for percent in range(-10, 11)], Lost()
    for pace in paces:
        for number, seconds in enumerate(schedule):
            startup = now = durable_at = min(seconds, costs.startups[min(number, 2)])
            kept = 0.0
            while (now := max(now + every * pace, durable_at)) + costs.save_seconds <= seconds:
                durable_at, kept = now + costs.save_seconds, kept + every * pace
                now += costs.save_cost
            saves = min(now - every * pace, seconds) - startup - kept
            total += Lost(startup, saves, seconds - startup - saves - kept)
    return Lost(*(part / len(paces) for part in astuple(total)))


def best_for_stock(costs: StockCosts, schedule: Sequence[float]) -> int:
    startups = ", ".join(f"{seconds:.1f}" for seconds in costs.startups)
    print(
        f"\nStock's costs: a step {costs.pace:.3f} s; a save loses {costs.save_cost:.2f} s and "
        f"takes {costs.save_seconds:.2f} s; its first three start-ups {startups} s"
    )
    print(f"{'Replayed on this schedule':34}{HEAD}")
    candidates = sorted({max(1, round(seconds / costs.pace)) for seconds in CANDIDATE_SECONDS})
    for every in candidates:
        name = f"every {every} steps ({every * costs.pace:.0f} s)"
        print(f"  {name:32}{replay(costs, schedule, every)}", flush=True)
    return min(candidates, key=lambda every: replay(costs, schedule, every).total)


def main(folder: Path, short: bool, also: Sequence[int], seed: int) -> None:
    chance = random.Random(seed)
    count, longest = (2, 40) if short else (12, 90)
    schedule = [chance.uniform(30, longest) for _ in range(count)]
    with_notice = chance.sample(range(count), count // 2)
    print(f"{count} lives of 30 to {longest} s, {sum(schedule):.0f} s in all.")
    print(f"Half get a notice {NOTICE_SECONDS:.0f} s before the kill, which stock does not hear.")

    costs = measure_stock(folder, saves=1 if short else 3)
    intervals = dict.fromkeys([best_for_stock(costs, schedule), *also])
    ours, *stock = trainers = [Trainer(folder), *(Trainer(folder, every) for every in intervals)]
    lives: dict[Trainer, list[Life]] = {trainer: [] for trainer in trainers}
    lost = dict.fromkeys(trainers, Lost())
    paces: dict[Trainer, list[float]] = {trainer: [] for trainer in trainers}
    for number, seconds in enumerate(schedule):
        title = f"Life {number + 1}: {seconds:.0f} s" + ", with a notice" * (number in with_notice)
        print(f"\n{title:34}{HEAD}{'held':>8}{'kept':>7}{'pace':>8}")
        for trainer in trainers[:: -1 if number % 2 else 1]:
            life = trainer.live(seconds, number in with_notice)
            # A life with hardly an undisturbed step borrows the pace of the one before.
            pace = life.pace or [costs.pace, *paces[trainer]][-1]
            lives[trainer].append(life)
            paces[trainer].append(pace)
            lost[trainer] += lost_in(life, pace)
            rest = f"{life.held:8.1f}{life.kept:7}{pace:8.3f}{'' if life.pace else ' (borrowed)'}"
            print(f"  {trainer.name:32}{lost_in(life, pace)}{rest}", flush=True)

    print(f"\n{'All lives, in seconds':34}{HEAD}{'held':>8}{'kept':>7}{'pace':>8}{'goodput':>9}")
    for trainer in trainers:
        held = sum(life.held for life in lives[trainer])
        kept, pace = sum(life.kept for life in lives[trainer]), statistics.fmean(paces[trainer])
        rest = f"{held:8.1f}{kept:7}{pace:8.3f}{1 - lost[trainer].total / held:9.2f}"
        print(f"  {trainer.name:32}{lost[trainer]}{rest}")
        if trainer.every_steps:
            print(f"  {'  the replay predicted':32}{replay(costs, schedule, trainer.every_steps)}")
    if chosen := status(ours.run).interval:
        print(f"  auto ended at {chosen.seconds:.1f} s: {chosen.why}")
    ratio = lost[ours].total / min(lost[trainer].total for trainer in stock)
    verdict = "a trial, too short to judge" if short else "holds" if ratio <= TARGET else "MISSED"
    print(f"  lost time over stock's least: {ratio:.2f}  target <= {TARGET}: {verdict}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="two lives, as a trial")
    parser.add_argument(
        "--also", type=int, nargs="+", default=[], metavar="STEPS", help="more intervals for stock"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the lives")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
